//! The one channel between the untrusted host and the guest. Nothing on it is secret, and nothing
//! that the host says can weaken a tenant's protection without showing in the claims.

use std::{fmt, time::Duration};

use anchorite_protocol::{
    Hex, Isolation, Precision, PublicKey, SandboxLayer, TenantId, TrafficShaping, usage::Signed,
};
use serde::{Deserialize, Serialize};

use crate::{
    blocks::{BlockName, MAX_SEALED_BYTES},
    frame::Message,
    gpu::{Compute, Driver},
    model::ModelSet,
    role::Role,
    socket::OUT_OF_DESCRIPTORS,
    status::{Activities, SealedMemory},
};

/// The version of this channel. [`Setup`] starts with it.
pub const HOST_VERSION: u32 = 1;
pub const MAX_TENANTS: usize = 4096;

/// Starts a supervisor, from init or `serve`. The listener, the model archive and the host channel come
/// with it.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// The simulator's file. Without one, the hardware attests.
    pub simulator: Option<String>,
    /// Whether to admit a confidential GPU, and bind its evidence into every report.
    pub attest_gpu: bool,
    pub driver: Driver,
    /// A cgroup v2 directory that the supervisor may fill.
    pub cgroup: Option<String>,
    /// Layers to leave off, on the simulated platform alone. The claims then lack them.
    pub skip_sandbox: Vec<SandboxLayer>,
}

impl Message for Launch {
    const MAX_HEAD: usize = 1 << 20;
    const MAX_DESCRIPTORS: usize = 3;
}

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    Order(Order),
    /// Answers a [`FromGuest::Store`]. The payload of a `Get` is the block, or empty if it is missing.
    Stored {
        request: u64,
        done: bool,
    },
}

/// What the host asks of the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Once, and before all but `Models`.
    Setup(Box<Setup>),
    /// Replaces the list of tenants.
    Roster(Vec<Tenant>),
    /// Vendor certificates to staple, as postcard.
    Collateral(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Finish running requests, seal, and end.
    Stop,
    /// Replaces the publisher's signed release to staple. Clients verify it.
    Release(Option<String>),
    /// Before `Setup`, and in place of the one model that it names. The first release's guest knows
    /// neither this order nor the next, so each is sent only where it is needed.
    Models(Vec<ModelOffer>),
    /// As `Roster`, with the models that each tenant may use, and its `adapter_bytes`.
    RosterInFull(Vec<(Tenant, ModelSet, u64)>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelOffer {
    pub name: String,
    pub aliases: Vec<String>,
    pub precision: Precision,
    /// The archives follow each other on one stream.
    pub archive_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Report(Report),
    Store { request: u64, tenant: TenantId, action: StoreAction },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StoreAction {
    /// The sealed block is the payload.
    Put(BlockName),
    Get(BlockName),
    DeleteAll,
}

/// All that the guest ever tells the host, sealed blocks aside.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Ready {
        model_digest: Hex<32>,
        sandbox: Vec<SandboxLayer>,
        /// `max_engines`, or as many as the GPU holds.
        engines: u16,
    },
    /// Why the boot failed. No tenant has connected yet, so the text cannot be a tenant's.
    Failed(String),
    /// Answers each roster with the entries that were not admitted.
    Roster {
        refused: Vec<(TenantId, RosterRefusal)>,
    },
    Fault {
        role: Role,
        tenant: Option<TenantId>,
        fault: Fault,
    },
    StartFailed(StartFailure),
    /// Which vendor certificates to fetch, as postcard.
    WantCollateral(#[serde(with = "serde_bytes")] Vec<u8>),
    Activity(Activities),
    SealedMemory(SealedMemory),
    /// Shows that the key which signs this tenant's usage is this boot's supervisor's.
    Meter {
        meter: PublicKey,
        tenant: TenantId,
        #[serde(with = "serde_bytes")]
        attestation: Vec<u8>,
    },
    Usage(Signed),
    /// The host sent what is not a message. The guest goes on serving, and hears no more from it.
    HostStrayed,
    /// The hardware has stopped giving reports, or without a failure has resumed.
    Attesting {
        failure: Option<String>,
    },
    /// Before `Ready`, if the host sent [`Order::Models`]: the digest of each.
    Models(Vec<Hex<32>>),
}

/// Why a process could not start. It had been given nothing of a tenant's, so the text is safe.
///
/// It travels as one string, since a released launcher stops reading at a shape that it does not know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum StartFailure {
    OutOfDescriptors,
    /// A cell or an engine, before it reached any GPU.
    Process(String),
    Gpu(String),
}

impl StartFailure {
    const PROCESS_TAG: &str = "process: ";
}

impl From<StartFailure> for String {
    fn from(failure: StartFailure) -> Self {
        match failure {
            StartFailure::OutOfDescriptors => OUT_OF_DESCRIPTORS.into(),
            StartFailure::Process(cause) => format!("{}{cause}", StartFailure::PROCESS_TAG),
            StartFailure::Gpu(cause) => cause,
        }
    }
}

impl From<String> for StartFailure {
    fn from(text: String) -> Self {
        match text.strip_prefix(Self::PROCESS_TAG) {
            Some(cause) => Self::Process(cause.into()),
            None if text == OUT_OF_DESCRIPTORS => Self::OutOfDescriptors,
            None => Self::Gpu(text),
        }
    }
}

impl Message for ToGuest {
    const MAX_HEAD: usize = 8 << 20;
    const MAX_PAYLOAD: usize = MAX_SEALED_BYTES;
}

impl Message for FromGuest {
    const MAX_HEAD: usize = 9 << 20;
    const MAX_PAYLOAD: usize = MAX_SEALED_BYTES;
}

/// The settings of one boot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub version: u32,
    pub model_name: String,
    pub precision: Precision,
    pub compute: Compute,
    /// Certificates name `ID.DOMAIN` as well as `ID.localhost`.
    pub domain: Option<String>,
    pub threads: u16,
    pub max_engines: u16,
    /// How many `pooled` tenants compute at once, and the most KV memory of each.
    pub pooled_lanes: u16,
    pub pooled_lane_bytes: u64,
    /// Whether engines that outnumber the cores read the weights together.
    pub read_in_step: bool,
    /// The boot fails without these.
    pub require_sandbox: Vec<SandboxLayer>,
    pub timers: Timers,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Timers {
    /// A cell ends after this long without work.
    pub cell_idle: Duration,
    /// A process that is silent for this long, with work to do, is replaced.
    pub hang: Duration,
    /// While others wait for an engine, its tenant may start requests for this long...
    pub engine_lease: Duration,
    /// ...and has this much longer to finish them.
    pub engine_grace: Duration,
    /// The longest wait before a process that keeps failing is started again.
    pub max_backoff: Duration,
    /// How long running requests have to finish when their cell is told to end.
    pub drain: Duration,
    /// How often usage totals are signed.
    pub usage: Duration,
}

/// A roster entry. It has no id: the guest derives that from the key.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    pub public_key: PublicKey,
    pub terms: Terms,
    pub quota: Quota,
}

/// The part of a tenant's claims that the roster chooses, once for the boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub isolation: Isolation,
    pub wipe_delay_ms: u32,
    pub traffic_shaping: TrafficShaping,
}

impl Terms {
    /// The shortest delay that a cell can keep, and so the shortest that is ever claimed.
    pub const MIN_WIPE_DELAY: Duration = Duration::from_secs(1);
    /// The longest that the guest keeps plaintext, whatever the host asks.
    pub const MAX_WIPE_DELAY: Duration = Duration::from_secs(3600);

    pub fn wipe_delay(&self) -> Duration {
        Duration::from_millis(self.wipe_delay_ms.into())
            .clamp(Self::MIN_WIPE_DELAY, Self::MAX_WIPE_DELAY)
    }

    /// When an engine lets go of a finished request. The rest of the delay is for wiping.
    pub fn retention(&self) -> Duration {
        self.wipe_delay() * 3 / 4
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// The tenant's share of the cores, against those of other busy tenants.
    pub weight: u8,
    pub concurrent_requests: u16,
    pub queued_requests: u16,
    pub tokens_per_minute: Option<u64>,
    pub connections: u16,
    pub attestations_per_second: u16,
    /// Live blocks, in the engine.
    pub kv_bytes: u64,
    /// The kernel ends the tenant's own engine if it has more than this resident.
    pub engine_bytes: Option<u64>,
    /// Sealed blocks, in guest memory.
    pub sealed_bytes: u64,
    /// Adapters that are in use, in the cell and again in the engine. It travels beside the rest, so
    /// that a roster keeps the shape that the first release's guest and launcher know.
    #[serde(skip)]
    pub adapter_bytes: u64,
}

impl Quota {
    /// On a GPU an engine takes all of it as it starts, whether or not it is ever used.
    pub fn default_adapter_bytes(on_gpu: bool) -> u64 {
        if on_gpu { 0 } else { 1 << 30 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RosterRefusal {
    TermsChanged,
    NotAlone,
    NoMig,
    TooLargeForGpu,
    TooManyTenants,
    NoModel,
}

impl fmt::Display for RosterRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TermsChanged => {
                "its isolation, wipe delay, traffic shaping and models are frozen until the appliance restarts"
            }
            Self::NotAlone => "a dedicated tenant must be the only one of its boot",
            Self::NoMig => "the `mig` level needs CUDA, a GPU with MIG instances, and Landlock",
            Self::TooLargeForGpu => "its engine would not fit in the GPU's memory; lower `kv_memory`, or for a pooled tenant `max_pooled`",
            Self::TooManyTenants => "this boot has admitted all the tenants that it can",
            Self::NoModel => "it may use none of the appliance's models",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Crashed,
    Hung,
    Strayed,
    Overstayed,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Crashed => "ended unexpectedly",
            Self::Hung => "stopped answering and was ended",
            Self::Strayed => "broke the protocol and was ended",
            Self::Overstayed => "outran its lease while others waited and was ended",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wipe_delay_is_bounded_whatever_the_host_asks() {
        let (isolation, traffic_shaping) = (Isolation::Process, TrafficShaping::FixedSize);
        let delay =
            |wipe_delay_ms| Terms { isolation, wipe_delay_ms, traffic_shaping }.wipe_delay();
        assert_eq!([0, 2000, u32::MAX].map(|asked| delay(asked).as_secs()), [1, 2, 3600]);
    }

    #[test]
    fn a_quota_has_the_first_release_s_bytes() {
        let released = [1, 2, 3, 1, 4, 5, 6, 7, 1, 8, 9];
        let quota = Quota { adapter_bytes: 10, ..postcard::from_bytes(&released).unwrap() };
        assert_eq!(
            (quota.sealed_bytes, postcard::to_stdvec(&quota).unwrap()),
            (9, released.into())
        );
    }

    #[test]
    fn a_failed_start_keeps_its_kind_and_reads_as_text() {
        use StartFailure::{Gpu, OutOfDescriptors, Process};
        for failure in [OutOfDescriptors, Process("a cause".into()), Gpu("a cause".into())] {
            let bytes = postcard::to_stdvec(&failure).unwrap();
            assert_eq!(postcard::from_bytes::<StartFailure>(&bytes).unwrap(), failure);
            assert!(postcard::from_bytes::<String>(&bytes).is_ok());
        }
    }
}
