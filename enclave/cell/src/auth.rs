//! Checks what the tenant has signed. The operator's config holds nothing that passes here.

use std::{
    cell::Cell,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use anchorite_protocol::{Grant, Hex, PROOF_HEADER, Proof, Purpose, bearer, http::API_KEY_HEADER};
use anchorite_wire::control::FromCell;
use hyper::{HeaderMap, header::AUTHORIZATION};

use crate::{CellState, failure::Failure};

/// The host sets the guest's clock, so this one never falls below a time that the tenant signed.
pub struct Clock {
    floor: Cell<(u64, Instant)>,
}

impl Clock {
    pub fn new(floor: u64) -> Self {
        Self { floor: Cell::new((floor, Instant::now())) }
    }

    /// Unix seconds.
    pub fn now(&self) -> u64 {
        let system = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let (signed, seen) = self.floor.get();
        system.max(signed.saturating_add(seen.elapsed().as_secs()))
    }
}

fn raise_clock_floor(cell: &CellState, signed: u64) {
    if signed > cell.clock.floor.get().0 {
        cell.clock.floor.set((signed, Instant::now()));
        let _ = cell.supervisor.try_send(FromCell::Clock(signed));
    }
}

/// Whether the tenant's identity signed this connection, for this purpose.
pub fn proof(cell: &CellState, headers: &HeaderMap, purpose: Purpose, exporter: &Hex<32>) -> bool {
    let proof =
        headers.get(PROOF_HEADER).and_then(|value| value.to_str().ok()?.parse::<Proof>().ok());
    let signed =
        proof.and_then(|proof| proof.verify(&cell.start.tenant.public_key, purpose, exporter));
    signed.inspect(|time| raise_clock_floor(cell, *time)).is_some()
}

pub fn token(cell: &CellState, headers: &HeaderMap) -> Result<Grant, Failure> {
    let refusal = |message: String| Failure::new(401, "invalid_api_key", message);
    let plain = || headers.get(API_KEY_HEADER)?.to_str().ok();
    let Some(token) = headers.get(AUTHORIZATION).and_then(bearer).or_else(plain) else {
        return Err(refusal("no API key was given; send `Authorization: Bearer TOKEN`".into()));
    };
    let tenant = &cell.start.tenant;
    let checked = Grant::open(token, &tenant.public_key).and_then(|grant| {
        raise_clock_floor(cell, grant.issued);
        grant.check(cell.clock.now(), tenant.terms.isolation, &cell.boot_ca).map(|()| grant)
    });
    checked.map_err(|error| refusal(error.to_string()))
}
