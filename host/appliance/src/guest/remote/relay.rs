//! Makes one unbroken channel of the connections to a remote guest.

use std::{
    convert::Infallible,
    io,
    mem::{self, Discriminant},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anchorite_protocol::Hex;
use anchorite_uplink::protocol::{self, Down, Purpose, Up};
use anchorite_wire::{
    frame,
    host::{FromGuest, Order, ToGuest},
    link::{Inbox, Outbox},
    socket::Packet,
};
use tokio::{
    io::{AsyncWriteExt, ReadHalf, WriteHalf},
    time::{self, Instant, MissedTickBehavior},
};

use super::dial::{Dialler, Stream};
use crate::log::Code;

/// The guest reports each second.
const SILENCE: Duration = Duration::from_secs(20);
/// A record has had this long to reach the disk before the guest is told to forget it.
const LOG_TIME: Duration = Duration::from_secs(5);

/// The latest order of each kind, encoded. Any may have been lost with a connection, and none does
/// harm twice.
type Orders = Vec<(Discriminant<Order>, Vec<u8>)>;

/// `stream` is attached already. Returns why the guest is this launcher's no more.
pub async fn run(
    dialler: Dialler,
    boot: Hex<16>,
    mut stream: Stream,
    (mut inbox, outbox): (Inbox<ToGuest>, Outbox<FromGuest>),
) -> String {
    let (mut orders, heard) = (Orders::new(), AtomicU64::new(0));
    let words = loop {
        let (reader, writer) = tokio::io::split(stream);
        let error = tokio::select! {
            outcome = hear(reader, &outbox, &heard) => match outcome {
                Ok(words) => break words,
                Err(error) => error,
            },
            Err(error) = tell(writer, &mut inbox, &mut orders, &heard) => error,
        };
        Code::ChannelLost.log(format_args!(
            "the connection to the guest failed, and it serves on without its store: {error}"
        ));
        stream = match dialler.dial(drop).await {
            Ok((stream, guest)) if guest.boot == boot => stream,
            Ok(_) => break "it has restarted".into(),
            Err(error) => break error.to_string(),
        };
        if protocol::write(&mut stream, &Purpose::Attach, &[]).await.is_ok() {
            Code::ChannelRestored.log("the guest is connected again");
        }
    };
    outbox.flush().await;
    words
}

async fn hear(
    mut reader: ReadHalf<Stream>,
    outbox: &Outbox<FromGuest>,
    heard: &AtomicU64,
) -> io::Result<String> {
    loop {
        match time::timeout(SILENCE, protocol::read(&mut reader)).await?? {
            (Up::Guest(message), payload) => {
                outbox.send(Packet::with_payload(message, payload)).await?
            }
            (Up::Record(number, report), _) if number > heard.load(Relaxed) => {
                outbox.send(FromGuest::Report(report)).await?;
                heard.store(number, Relaxed);
            }
            (Up::Record(..), _) => {}
            (Up::Ended(words), _) => return Ok(words.replace(char::is_control, " ")),
        }
    }
}

async fn tell(
    mut writer: WriteHalf<Stream>,
    inbox: &mut Inbox<ToGuest>,
    orders: &mut Orders,
    heard: &AtomicU64,
) -> io::Result<Infallible> {
    for (_, order) in &*orders {
        writer.write_all(order).await?;
    }
    writer.flush().await?;
    let (mut ticks, mut logged) = (time::interval_at(Instant::now() + LOG_TIME, LOG_TIME), 0);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (message, payload) = tokio::select! {
            Ok(packet) = inbox.receive() => (Down::Host(packet.message), packet.payload),
            _ = ticks.tick() => (Down::Logged(mem::replace(&mut logged, heard.load(Relaxed))), Default::default()),
        };
        if let Down::Host(ToGuest::Order(order)) = &message {
            orders.retain(|(kind, _)| *kind != mem::discriminant(order));
            orders.push((mem::discriminant(order), frame::encode(&message, 0)?));
        }
        protocol::write(&mut writer, &message, &payload).await?;
    }
}
