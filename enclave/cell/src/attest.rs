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

/// Each has a budget of its own, so that none spends another's.
#[derive(Clone, Copy, PartialEq)]
pub enum Asker {
    Stranger,
    /// Holds some credential, which may have been revoked.
    Staff,
    Root,
}

#[derive(Default)]
struct Queue {
    turn: Mutex<()>,
    waiting: RefCell<Option<oneshot::Sender<(AttestOutcome, Bytes)>>>,
}

pub struct Attestations {
    /// By [`Asker`].
    budgets: [RefCell<Bucket>; 3],
    /// For strangers, and for those who have signed.
    queues: [Queue; 2],
}

impl Attestations {
    pub fn new(quota: &Quota) -> Self {
        let rate = quota.attestations_per_second.into();
        let budget = |rate| RefCell::new(Bucket::new(rate, SECOND, Instant::now()));
        Self {
            budgets: [UNSIGNED_ATTESTATIONS, rate, rate].map(budget),
            queues: Default::default(),
        }
    }

    pub fn set_quota(&self, quota: &Quota) {
        for asker in [Asker::Staff, Asker::Root] {
            let mut budget = self.budgets[asker as usize].borrow_mut();
            budget.resize(quota.attestations_per_second.into(), SECOND, Instant::now());
        }
    }

    fn queue(&self, signed: bool) -> &Queue {
        &self.queues[usize::from(signed)]
    }

    pub fn deliver(&self, signed: bool, outcome: AttestOutcome, attestation: Bytes) {
        if let Some(waiting) = self.queue(signed).waiting.take() {
            let _ = waiting.send((outcome, attestation));
        }
    }
}

pub async fn answer(
    cell: &Rc<CellState>,
    request: Request,
    exporter: Hex<32>,
    asker: Asker,
) -> Result<Response, Failure> {
    let offer: AttestOffer =
        http::read_json(request, r#"{"nonce": "64 hexadecimal digits"}"#).await?;
    let over_quota = || Failure::over_quota("attestations a second", Duration::ZERO);
    if !cell.attestations.budgets[asker as usize].borrow_mut().take(Instant::now()) {
        return Err(over_quota());
    }
    let (reply, answer) = oneshot::channel();
    let accepts =
        Accepts { oldest_claims: offer.oldest_claims(), boot_gpu_report: offer.boot_gpu_report };
    let binding = Binding { nonce: offer.nonce, exporter };
    let signed = asker != Asker::Stranger;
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
    let queue = cell.attestations.queue(signed);
    let _turn = queue.turn.lock().await;
    if client.is_closed() {
        return None;
    }
    let (reply, answer) = oneshot::channel();
    queue.waiting.replace(Some(reply));
    cell.supervisor.send(request).await.ok()?;
    client.send(answer.await.ok()?).ok()
}
