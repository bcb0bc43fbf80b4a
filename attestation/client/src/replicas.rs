//! Finds the replicas behind one address.

use std::collections::HashSet;

use anchorite_protocol::TenantKeys;
use anchorite_verify::Policy;

use crate::{
    Attested, Endpoint, Error, Unverified, connection::CellId, server_name::ServerNameIndex,
};

/// Visits, once each, every replica to which a [`Client`](crate::Client) could now be sent by a
/// balancer with affinity. The first is the tenant's usual one.
pub struct Replicas<'a> {
    endpoint: &'a Endpoint,
    keys: &'a TenantKeys,
    policy: &'a Policy,
    name_index: Option<ServerNameIndex>,
    cells: HashSet<CellId>,
    said_unknown: bool,
}

impl<'a> Replicas<'a> {
    /// Connects to nothing yet.
    pub fn new(endpoint: &'a Endpoint, keys: &'a TenantKeys, policy: &'a Policy) -> Self {
        let (name_index, cells) = (Some(ServerNameIndex::FIRST), HashSet::new());
        Self { endpoint, keys, policy, name_index, cells, said_unknown: false }
    }

    /// The next replica, verified, or why it could not be.
    pub async fn next(&mut self) -> Option<Result<Attested, Error>> {
        loop {
            let name_index = self.name_index?;
            self.name_index = name_index.next();
            match Unverified::connect_by(self.endpoint, self.keys.tenant_id(), name_index).await {
                Ok(connection) if self.cells.insert(connection.cell_id()) => {
                    return Some(connection.verify(self.keys, self.policy).await);
                }
                Ok(_) => {}
                Err(Error::UnknownTenant(_)) if self.said_unknown => {}
                Err(error) => {
                    self.said_unknown |= matches!(error, Error::UnknownTenant(_));
                    // Every name would wait as long for an address that does not answer.
                    if error.is_connect_timeout() {
                        self.name_index = None;
                    }
                    return Some(Err(error));
                }
            }
        }
    }
}
