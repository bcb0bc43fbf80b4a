//! The attestation route. The cell adds its own connection's exporter, and the supervisor does the rest.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use anchorite_protocol::{AttestOffer, Binding, Hex};
use anchorite_wire::{
    control::{Accepts, AttestOutcome, FromCell, UNSIGNED_ATTESTATIONS},
    host::Quota,
    rate::Bucket,
};
use bytes::Bytes;
use tokio::{
    sync::{Mutex, oneshot},
    task,
};

use crate::{
    CellState,
    failure::Failure,
    http::{self, Request, Response},
};

const SECOND: Duration = Duration::from_secs(1);

struct Limiter {
    budget: RefCell<Bucket>,
    turn: Mutex<()>,
    waiting: RefCell<Option<oneshot::Sender<(AttestOutcome, Bytes)>>>,
}

/// One rate limit and queue for strangers, and one for the tenant, so that neither spends the other's budget.
pub struct Attestations([Limiter; 2]);

impl Attestations {
    pub fn new(quota: &Quota) -> Self {
        Self([UNSIGNED_ATTESTATIONS, quota.attestations_per_second.into()].map(|rate| Limiter {
            budget: RefCell::new(Bucket::new(rate, SECOND, Instant::now())),
            turn: Mutex::new(()),
            waiting: RefCell::default(),
        }))
    }

    pub fn set_quota(&self, quota: &Quota) {
        let rate = quota.attestations_per_second.into();
        self.limiter(true).budget.borrow_mut().resize(rate, SECOND, Instant::now());
    }

    fn limiter(&self, signed: bool) -> &Limiter {
        &self.0[usize::from(signed)]
    }

    pub fn deliver(&self, signed: bool, outcome: AttestOutcome, attestation: Bytes) {
        if let Some(waiting) = self.limiter(signed).waiting.take() {
            let _ = waiting.send((outcome, attestation));
        }
    }
}

pub async fn answer(
    cell: &Rc<CellState>,
    request: Request,
    exporter: Hex<32>,
    signed: bool,
) -> Result<Response, Failure> {
    let offer: AttestOffer =
        http::read_json(request, r#"{"nonce": "64 hexadecimal digits"}"#).await?;
    let over_quota = || Failure::over_quota("attestations a second", Duration::ZERO);
    if !cell.attestations.limiter(signed).budget.borrow_mut().take(Instant::now()) {
        return Err(over_quota());
    }
    let (reply, answer) = oneshot::channel();
    let accepts =
        Accepts { oldest_claims: offer.oldest_claims(), boot_gpu_report: offer.boot_gpu_report };
    let binding = Binding { nonce: offer.nonce, exporter };
    let request = FromCell::Attest { binding, accepts, signed };
    task::spawn_local(ask(cell.clone(), request, signed, reply));
    match answer.await {
        Ok((AttestOutcome::Done, attestation)) => Ok(http::json(attestation)),
        Ok((AttestOutcome::OverQuota, _)) => Err(over_quota()),
        _ => Err(Failure::unavailable("attestation_failed", "the hardware gave no report")),
    }
}

/// A task of its own, so that the turn is held until the supervisor answers even if the client leaves.
async fn ask(
    cell: Rc<CellState>,
    request: FromCell,
    signed: bool,
    client: oneshot::Sender<(AttestOutcome, Bytes)>,
) -> Option<()> {
    let limiter = cell.attestations.limiter(signed);
    let _turn = limiter.turn.lock().await;
    if client.is_closed() {
        return None;
    }
    let (reply, answer) = oneshot::channel();
    limiter.waiting.replace(Some(reply));
    cell.supervisor.send(request).await.ok()?;
    client.send(answer.await.ok()?).ok()
}
