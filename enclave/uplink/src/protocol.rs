//! What crosses the launcher's connections, and what init and the uplink tell each other.

use std::io;

use anchorite_protocol::Hex;
use anchorite_wire::{
    boot::Boot,
    frame::{self, Message, PREFIX_BYTES},
    host::{FromGuest, Report, ToGuest},
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Where the guest listens for its launcher.
pub const PORT: u16 = 8442;
pub const VERSION: u32 = 1;
/// A key disk starts with this, and then the launcher's key.
pub const KEY_DISK_MAGIC: &[u8] = b"anchorite key 1\n";

/// From init, with the listener, the vault's socket and the loader's.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub key: Hex<32>,
    pub guest: Guest,
}

/// From init: why the guest ends.
#[derive(Serialize, Deserialize)]
pub struct LastWords(pub String);

/// The guest sends this on each connection, after a [`Greeting`](anchorite_wire::boot::Greeting) with [`VERSION`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Guest {
    /// Random, so that a launcher can tell a reboot from a lost connection.
    pub boot: Hex<16>,
    pub cores: u16,
    /// Names the firmware, whose endorsement the launcher then fetches.
    pub mrtd: Option<Hex<48>>,
    /// What an earlier [`Purpose::Boot`] said of its models.
    pub models: Option<Hex<32>>,
}

/// The launcher's first message.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// This connection is the channel from now on.
    Attach,
    /// The models' archives follow, bare.
    Boot { boot: Boot, models: Hex<32> },
}

#[derive(Serialize, Deserialize)]
pub enum Down {
    Host(ToGuest),
    /// The usage log has each [`Up::Record`] up to this number.
    Logged(u64),
}

#[derive(Serialize, Deserialize)]
pub enum Up {
    Guest(FromGuest),
    /// For the usage log. Each launcher is sent it until one has logged it.
    Record(u64, Report),
    Ended(String),
}

impl Message for Start {
    const MAX_HEAD: usize = 1024;
    const MAX_DESCRIPTORS: usize = 3;
}

impl Message for LastWords {
    const MAX_HEAD: usize = 8 << 10;
}

impl Message for Guest {
    const MAX_HEAD: usize = 1024;
}

impl Message for Purpose {
    const MAX_HEAD: usize = Boot::MAX_HEAD;
}

impl Message for Down {
    const MAX_HEAD: usize = ToGuest::MAX_HEAD;
    const MAX_PAYLOAD: usize = ToGuest::MAX_PAYLOAD;
}

impl Message for Up {
    const MAX_HEAD: usize = FromGuest::MAX_HEAD + 16;
    const MAX_PAYLOAD: usize = FromGuest::MAX_PAYLOAD;
}

pub async fn read<M: Message>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(M, Vec<u8>)> {
    let mut prefix = [0; PREFIX_BYTES];
    stream.read_exact(&mut prefix).await?;
    let (head, payload) = frame::lengths::<M>(prefix)?;
    let (mut head, mut payload) = (vec![0; head], vec![0; payload]);
    stream.read_exact(&mut head).await?;
    stream.read_exact(&mut payload).await?;
    Ok((frame::decode(&head)?, payload))
}

pub async fn write<M: Message>(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &M,
    payload: &[u8],
) -> io::Result<()> {
    stream.write_all(&frame::encode(message, payload.len())?).await?;
    stream.write_all(payload).await?;
    stream.flush().await
}
