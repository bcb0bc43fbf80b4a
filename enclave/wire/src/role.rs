//! The kinds of process that the supervisor starts.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Vault,
    Loader,
    Router,
    Cell,
    Engine,
    Probe,
    Holder,
    /// Init starts this one.
    Uplink,
}

impl Role {
    pub const ALL: [Self; 8] = [
        Self::Vault,
        Self::Loader,
        Self::Router,
        Self::Cell,
        Self::Engine,
        Self::Probe,
        Self::Holder,
        Self::Uplink,
    ];

    /// The first argument on the process's command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vault => "vault",
            Self::Loader => "loader",
            Self::Router => "router",
            Self::Cell => "cell",
            Self::Engine => "engine",
            Self::Probe => "probe",
            Self::Holder => "holder",
            Self::Uplink => "uplink",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
