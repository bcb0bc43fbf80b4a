//! The first frames on a VM's host channel, which are init's. The [`host`](crate::host) messages follow.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::frame::Message;

/// The name of the virtio-serial port that carries the channel.
pub const CHANNEL_PORT: &str = "anchorite.host";
/// The serial numbers of the virtio disks.
pub const MODEL_DISK: &str = "model";
pub const GPU_DISK: &str = "gpu";

/// Init starts each of its lines on the serial console with this. Its last says why the guest ended.
pub const CONSOLE_PREFIX: &str = "anchorite-init: ";
pub const STOPPED_IN_ORDER: &str = "it stopped in order";

/// Init speaks first, because firmware may open the port too and would swallow what it found there.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// Its [`HOST_VERSION`](crate::host::HOST_VERSION), which covers these frames too.
    pub version: u32,
}

impl Message for Greeting {
    const MAX_HEAD: usize = 8;
}

/// None of this is measured, so none of it can weaken the guest without showing in the claims.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    /// The simulator's file. Only an image whose command line says so takes one.
    pub simulator: Option<String>,
    pub attest_gpu: bool,
    /// The length of the archive on the model disk, without the padding of its last sector.
    pub model_bytes: u64,
    pub network: Network,
}

impl Message for Boot {
    const MAX_HEAD: usize = 32 << 10;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub address: Ipv4Addr,
    pub prefix_bits: u8,
    pub gateway: Option<Ipv4Addr>,
    pub port: u16,
}
