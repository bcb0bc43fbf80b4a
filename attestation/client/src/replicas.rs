//! Finds the replicas behind one address.
//!
//! A balancer sends each server name to one replica, and an appliance reads only the name's first
//! label. So another name for the same tenant is a way past a replica that is down or untrusted.

use std::collections::HashSet;

use anchorite_protocol::{TenantId, TenantKeys};
use anchorite_verify::Policy;

use crate::{Attested, Endpoint, Error, Unverified, connection::CellId};

/// One of the server names by which a tenant is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Way(u8);

impl Way {
    pub const HOME: Self = Self(0);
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

/// Visits, once each, every replica to which a [`Client`](crate::Client) could now be sent by a
/// balancer with affinity. The first is the tenant's usual one.
pub struct Replicas<'a> {
    endpoint: &'a Endpoint,
    keys: &'a TenantKeys,
    policy: &'a Policy,
    way: Option<Way>,
    cells: HashSet<CellId>,
    said_unknown: bool,
}

impl<'a> Replicas<'a> {
    /// Connects to nothing yet.
    pub fn new(endpoint: &'a Endpoint, keys: &'a TenantKeys, policy: &'a Policy) -> Self {
        let (way, cells) = (Some(Way::HOME), HashSet::new());
        Self { endpoint, keys, policy, way, cells, said_unknown: false }
    }

    /// The next replica, verified, or why it could not be.
    pub async fn next(&mut self) -> Option<Result<Attested, Error>> {
        loop {
            let way = self.way?;
            self.way = way.next();
            match Unverified::connect_by(self.endpoint, self.keys.tenant_id(), way).await {
                Ok(connection) if self.cells.insert(connection.cell_id()) => {
                    return Some(connection.verify(self.keys, self.policy).await);
                }
                Ok(_) => {}
                Err(Error::UnknownTenant(_)) if self.said_unknown => {}
                Err(error) => {
                    self.said_unknown |= matches!(error, Error::UnknownTenant(_));
                    // Every name would wait as long for an address that does not answer.
                    if error.is_connect_timeout() {
                        self.way = None;
                    }
                    return Some(Err(error));
                }
            }
        }
    }
}
