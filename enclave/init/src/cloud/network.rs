//! Takes an address by DHCP, before there is any tenant. No reply is read after that.

use std::{
    fs,
    io::{self, Read},
    net::{Ipv4Addr, SocketAddrV4},
    thread,
    time::{Duration, Instant},
};

use anchorite_protocol::{Hex, random};
use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use super::dhcp::{ACK, CLIENT_PORT, DISCOVER, Exchange, Lease, OFFER, REQUEST, SERVER_PORT};

const CARD: &str = "/sys/class/net/eth0";
const IP: u16 = 0x0800;
const REPLY_WAIT: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 100;
const NONE: Ipv4Addr = Ipv4Addr::UNSPECIFIED;

pub fn bring_up() -> Result<Ipv4Addr> {
    let mac =
        fs::read_to_string(format!("{CARD}/address")).context("the VM has no network card")?;
    let Hex(mac) = mac.trim().replace(':', "").parse().map_err(anyhow::Error::msg)?;
    // Up, with broadcast and multicast.
    fs::write(format!("{CARD}/flags"), "0x1003")?;
    let sender = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    sender.set_broadcast(true)?;
    sender.bind_device(Some(b"eth0"))?;
    sender.bind(&SocketAddrV4::new(NONE, CLIENT_PORT).into())?;
    let send = move |message: Vec<u8>| {
        sender.send_to(&message, &SocketAddrV4::new(Ipv4Addr::BROADCAST, SERVER_PORT).into())
    };

    // A server may send to the address that it offers, which no other kind of socket would hear.
    let receiver = Socket::new(Domain::PACKET, Type::DGRAM, Some(i32::from(IP.to_be()).into()))?;
    receiver.set_read_timeout(Some(REPLY_WAIT / 10))?;
    let attempt = |_| {
        let exchange = Exchange { id: random(), mac };
        let ask = |kind, offer, answer| {
            // The link may not be up yet.
            let _ = send(exchange.message(kind, offer, NONE));
            hear(&receiver, exchange, answer)
        };
        ask(REQUEST, Some(ask(DISCOVER, None, OFFER)?), ACK)
    };
    let lease = (0..ATTEMPTS).find_map(attempt).context("DHCP gave no usable address")?;
    configure(lease).context("the kernel refused what DHCP gave")?;

    // A cloud gives a VM one address for life, so the lease is only kept from running out.
    let renewal = Duration::from_secs((lease.seconds / 3).max(60).into());
    thread::spawn(move || {
        loop {
            thread::sleep(renewal);
            let _ = send(Exchange { id: random(), mac }.message(REQUEST, None, lease.address));
        }
    });
    Ok(lease.address)
}

fn hear(mut receiver: &Socket, exchange: Exchange, kind: u8) -> Option<Lease> {
    let (asked, mut packet) = (Instant::now(), [0; 2048]);
    while asked.elapsed() < REPLY_WAIT {
        let bytes = receiver.read(&mut packet).unwrap_or(0);
        if let Some(lease) = exchange.reply(kind, &packet[..bytes]) {
            return Some(lease);
        }
    }
    None
}

fn configure(lease: Lease) -> io::Result<()> {
    // A card that cannot do so much keeps its own.
    let _ = lease.mtu.map(|mtu| fs::write(format!("{CARD}/mtu"), mtu.to_string()));
    anchorite_sys::configure_interface(c"eth0", lease.address, lease.netmask)?;
    let Some(router) = lease.router else { return Ok(()) };
    // Google's netmask leaves the router outside the network.
    anchorite_sys::add_neighbour_route(c"eth0", router)?;
    anchorite_sys::add_default_route(router)
}
