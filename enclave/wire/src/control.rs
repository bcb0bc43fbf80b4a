//! Between the supervisor and its children. No message from a cell or an engine names a tenant:
//! the supervisor knows whose it is by the socket.

use std::time::Duration;

use anchorite_protocol::{
    Binding, Device, Hex, ModelKind, PADDED_LIST_BYTES, Precision, SandboxLayer, TenantId,
    TrafficShaping, usage::Totals,
};
use serde::{Deserialize, Serialize};

use crate::{
    frame::bounds,
    gpu::GpuAccess,
    host::{Order, Quota, Report, Tenant, Timers},
    model::{Listing, MAX_MODELS},
    status,
};

/// Attestations a second for those who cannot sign as the tenant, on top of its quota.
pub const UNSIGNED_ATTESTATIONS: u64 = 2;
/// How long an ending cell has to seal its last blocks, once its requests have had their time.
pub const SEAL_WAIT: Duration = Duration::from_secs(3);

// The most bytes of head and of payload, and the most descriptors.
bounds! {
    Confine: 64 << 10, 0, 0;
    Confined: 512, 0, 0;
    Load: 8, 0, 1;
    Loaded: 1024, 0, 2;
    Listen: 8, 0, 1;
    Routed: 64, 0, 1;
    VaultOrder: 9 << 20, 0, 1;
    Order: 8 << 20, 0, 0;
    CellStart: 64 << 10, PADDED_LIST_BYTES, MAX_MODELS + 1;
    CellKey: 256, 0, 0;
    CellCertificate: 8192, 0, 0;
    ToCell: 128, 8 << 20, 1;
    FromCell: 256, PADDED_LIST_BYTES, 0;
    EngineStart: 64, 0, 3;
    Join: 112, 0, 1;
    CoreGrant: 16, 0, 0;
    EngineActivity: 8, 0, 0;
}

/// The first message to every child.
#[derive(Serialize, Deserialize)]
pub struct Confine {
    /// The layers to apply, all or nothing. `None` asks which of them this kernel grants.
    pub layers: Option<Vec<SandboxLayer>>,
    pub memory_bytes: Option<u64>,
    /// Only for a child that is to open the GPU.
    pub gpu: Option<GpuAccess>,
}

/// The first message from every child, sent before it is given anything to read.
#[derive(Serialize, Deserialize)]
pub struct Confined(pub Result<Vec<SandboxLayer>, String>);

/// To the loader, with the archive. The last is how many threads it may use.
#[derive(Serialize, Deserialize)]
pub struct Load(pub Precision, pub Device, pub u16);

/// From the loader, with the weights and the model's metadata, or why there are none.
#[derive(Serialize, Deserialize)]
pub struct Loaded(pub Result<Summary, String>);

/// What the supervisor needs to know of a model.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub kind: ModelKind,
    pub context_tokens: u32,
}

/// To the router, with the listening socket.
#[derive(Serialize, Deserialize)]
pub struct Listen;

/// From the router, with a connection that names this tenant. `None` only shows that it is alive.
#[derive(Serialize, Deserialize)]
pub struct Routed(pub Option<TenantId>);

/// To the vault, which answers with the host's [`Order`]s.
#[derive(Serialize, Deserialize)]
pub enum VaultOrder {
    /// First, with the host channel.
    Connect,
    /// With the link to a new cell.
    Attach {
        tenant: TenantId,
        shaping: TrafficShaping,
        sealed_bytes: u64,
    },
    /// A tenant's quota has changed.
    Resize {
        tenant: TenantId,
        sealed_bytes: u64,
    },
    /// Frees the memory of a tenant who has left the roster.
    Evict(TenantId),
    Report(Report),
    /// Finish writing to the host, and end.
    Flush,
}

/// To a new cell, with the metadata of each model, and then the link to the vault. The payload is
/// the last [`FromCell::AccessList`].
#[derive(Serialize, Deserialize)]
pub struct CellStart {
    pub tenant: Tenant,
    pub adapter_bytes: u64,
    /// The tenant's own. Other messages name one by its place here.
    pub models: Vec<Listing>,
    pub timers: Timers,
    /// The latest time that the tenant has signed in this boot.
    pub clock_floor: u64,
    /// The same for all of the tenant's cells in this boot.
    pub totals_key: [u8; 32],
}

/// A new cell's TLS key, as an uncompressed P-256 point.
#[derive(Serialize, Deserialize)]
pub struct CellKey(pub Hex<65>);

#[derive(Serialize, Deserialize)]
pub struct CellCertificate {
    pub leaf: Vec<u8>,
    pub boot_ca: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum ToCell {
    /// With a client's socket.
    Connection,
    /// The payload is the attestation as JSON, if there is one.
    Attested {
        signed: bool,
        outcome: AttestOutcome,
    },
    /// With the link to a new engine for this model.
    Engine(usize),
    /// How badly others want this model's engine; `None` once nobody waits any more.
    Yield(usize, Option<Urgency>),
    /// Replaces the quota, and its `adapter_bytes`, for all that is not already running.
    Quota(Quota, u64),
    Ping,
    /// Finish running requests, seal, and end.
    Drain,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum AttestOutcome {
    Done,
    OverQuota,
    HardwareFailed,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Urgency {
    /// Give the engine back as soon as it has no work.
    WhenIdle,
    /// The lease is over: give it no more work.
    Now,
}

/// What a client takes in an attestation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Accepts {
    pub oldest_claims: u32,
    pub boot_gpu_report: bool,
}

impl Accepts {
    pub const EVERY_RELEASE: Self = Self { oldest_claims: 1, boot_gpu_report: false };
}

#[derive(Serialize, Deserialize)]
pub enum FromCell {
    /// One signed and one unsigned request may be open at a time.
    Attest {
        binding: Binding,
        accepts: Accepts,
        signed: bool,
    },
    /// Joins the queue for an engine for this model. `ReleaseEngine` must follow before the next.
    WantEngine(usize),
    ReleaseEngine(usize),
    /// The engine has had work, and has said nothing, for the hang time.
    EngineSilent(usize),
    /// The tenant signed this time.
    Clock(u64),
    /// The payload is for the tenant's next cell.
    AccessList,
    Pong(status::Load),
    /// What requests have used of this model since the last report.
    Used(usize, Totals),
    /// Ready to end. The count shows whether a connection crossed this message.
    Idle {
        connections: u64,
    },
}

/// To a new engine, with the socket on which its cells [`Join`], the weights, and any shared copy
/// of them. One on the GPU answers with [`Started`](crate::gpu::Started).
#[derive(Serialize, Deserialize)]
pub struct EngineStart {
    pub kind: ModelKind,
    pub device: Device,
    pub threads: u16,
    /// How many cells it serves at once: one, unless it is the pooled engine.
    pub lanes: u16,
    pub lane_bytes: u64,
    pub adapter_bytes: u64,
    /// No cell waits for it yet.
    pub is_spare: bool,
}

/// On a spare engine's command line. It is as long as the tenant's id that takes its place.
pub const SPARE_LABEL: &str = "spare                           ";

/// To an engine, with the link to a cell.
#[derive(Serialize, Deserialize)]
pub struct Join {
    pub kv_bytes: u64,
    pub adapter_bytes: u64,
    /// Whether any tier would keep a sealed block.
    pub export_blocks: bool,
    /// How long the engine may keep anything of a job that has ended.
    pub retention: Duration,
    /// In place of [`SPARE_LABEL`].
    pub label: String,
}

/// What an engine may do from now on.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreGrant {
    /// How many threads it may use. With 0 it must pause.
    pub cores: u16,
    /// Engines outnumber the cores, so each memory-bound step must wait for the next round, in which
    /// they read the weights together.
    pub in_rounds: bool,
    /// The number of the round that it is in. It takes one step on one core, and yields after each layer.
    pub round: Option<u32>,
}

/// All that an engine can tell the supervisor. It repeats `Busy` to show that it is alive.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum EngineActivity {
    #[default]
    Idle,
    Busy,
    AwaitingRound,
}
