//! Counts what the supervisor has not yet been told. Each count leaves here exactly once.

use std::{cell::RefCell, io};

use anchorite_protocol::usage::Totals;
use anchorite_wire::{
    control::FromCell,
    status::{Load, Refusals},
};

use crate::{CellState, failure::Failure};

#[derive(Default)]
pub struct UnreportedCounts {
    refusals: RefCell<Refusals>,
}

impl UnreportedCounts {
    pub fn refuse(&self, failure: &Failure) {
        let refusals = &mut *self.refusals.borrow_mut();
        let count = match failure.error.status() {
            // An orderly stop is no failure: the request goes to another replica.
            _ if failure.draining => return,
            401 | 403 => &mut refusals.unauthorized,
            429 => &mut refusals.over_quota,
            ..500 => &mut refusals.invalid,
            500.. => &mut refusals.failed,
        };
        *count = count.saturating_add(1);
    }
}

/// Answers a ping, and is the last thing that a cell does.
pub async fn report(cell: &CellState) -> io::Result<()> {
    for (number, model) in cell.models.served.iter().enumerate() {
        let used = model.unreported.take();
        if used != Totals::default() {
            cell.supervisor.send(FromCell::Used(number, used)).await?;
        }
    }
    let (running, queued) = cell.quotas.running_and_queued();
    let (connections, refusals) = (cell.connections.trusted(), cell.tally.refusals.take());
    cell.supervisor.send(FromCell::Pong(Load { connections, running, queued, refusals })).await
}
