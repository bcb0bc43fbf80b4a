//! What the supervisor states about one tenant's cell, under the hardware's signature.

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::TenantId;

/// The version of [`Claims`]. Its fields are frozen: what is new goes in [`ClaimsV2`](crate::ClaimsV2).
pub const CLAIMS_VERSION: u32 = 1;

/// Everything but `cell_key` is frozen for the boot. Other tenants are never mentioned.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    pub version: u32,
    pub tenant: TenantId,
    /// SHA-256 of the DER SubjectPublicKeyInfo in the cell's TLS certificate.
    pub cell_key: Hex<32>,
    /// SHA-256 of the DER certificate of this boot's CA.
    pub boot_ca: Hex<32>,
    pub release: String,
    pub platform: Platform,
    pub model: ModelClaim,
    pub isolation: Isolation,
    pub sandbox: Vec<SandboxLayer>,
    /// How long after a request its plaintext is gone.
    pub wipe_delay_ms: u32,
    pub traffic_shaping: TrafficShaping,
    pub device: Device,
    pub weight_placement: WeightPlacement,
    pub gpu: Option<GpuClaim>,
}

/// The model that the cell serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelClaim {
    /// The operator's label. Only the digest identifies the model.
    pub name: String,
    pub precision: Precision,
    /// Covers the precision and every file read.
    pub digest: Hex<32>,
}

/// The GPU that the supervisor attested at boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuClaim {
    /// Binds the GPU's evidence into the CPU's report.
    pub evidence: Hex<32>,
    pub mode: GpuMode,
}

/// Declares an enum whose variants have one spelling in JSON, TOML, flags and messages.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $word)] $variant,)+
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.trim() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("expected one of {}", [$($word),+].join(", "))),
                }
            }
        }
    };
}

words! {
    /// Who signs the report.
    Platform {
        Snp = "snp",
        Tdx = "tdx",
        /// Real formats under a locally made root. It protects nothing from the host.
        Simulated = "simulated",
    }
}

words! {
    /// What a tenant shares with others.
    Isolation {
        /// The only tenant of this boot.
        Dedicated = "dedicated",
        /// Its own engine on its own MIG instance.
        Mig = "mig",
        /// Its own engine.
        Process = "process",
        /// An engine that sees the tokens of every tenant who chose this level.
        Pooled = "pooled",
    }
}

impl Isolation {
    /// The levels that policies and tokens accept unless told otherwise.
    pub const UNSHARED: [Self; 3] = [Self::Dedicated, Self::Mig, Self::Process];
}

words! {
    /// A confinement in force on cells and engines.
    SandboxLayer {
        Seccomp = "seccomp",
        Landlock = "landlock",
        NoDumps = "no-dumps",
        Uid = "uid",
        Namespaces = "namespaces",
        Cgroup = "cgroup",
    }
}

words! {
    /// How the weights are stored for computing.
    Precision {
        Bf16 = "bf16",
        Q8 = "q8",
        Q4 = "q4",
    }
}

words! {
    /// Which routes a model answers at.
    ModelKind {
        /// It writes text.
        Chat = "chat",
        Embedding = "embedding",
        Rerank = "rerank",
    }
}

words! {
    /// What a streamed reply hides from someone who watches the wire.
    TrafficShaping {
        None = "none",
        FixedSize = "fixed-size",
    }
}

words! {
    /// What the engine computes on.
    Device {
        Cpu = "cpu",
        Cuda = "cuda",
    }
}

words! {
    /// Where an engine finds the weights.
    WeightPlacement {
        /// One copy in memory that the kernel keeps read-only.
        Sealed = "sealed",
        /// A copy on the GPU for each engine.
        Private = "private",
        /// One copy on the GPU, which a hijacked engine could write to.
        Shared = "shared",
    }
}

words! {
    /// The GPU's confidential-computing mode, as its driver reports it.
    GpuMode {
        Confidential = "confidential",
        Devtools = "devtools",
        Off = "off",
    }
}
