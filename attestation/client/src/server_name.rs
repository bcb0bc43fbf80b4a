//! The server names by which a client asks for its tenant's cell.
//!
//! A balancer sends each server name to one replica, and an appliance reads only the name's first
//! label. So another name for the same tenant may reach another replica.

use anchorite_protocol::TenantId;

/// One of the server names by which a tenant is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ServerNameIndex(u8);

impl ServerNameIndex {
    pub const FIRST: Self = Self(0);
    const COUNT: u8 = 16;

    pub fn next(self) -> Option<Self> {
        (self.0 + 1 < Self::COUNT).then_some(Self(self.0 + 1))
    }

    pub fn server_name(self, tenant: TenantId) -> String {
        match self.0 {
            0 => tenant.server_name(),
            detour => format!("{tenant}.{detour}.detour.localhost"),
        }
    }
}
