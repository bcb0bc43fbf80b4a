//! Serves one cell with a model that gives vectors. Inputs run one at a time, so none can change
//! another's result, and nothing of one outlives it: there is no cache to keep or to seal.

mod model;
mod turns;

use std::{io, sync::mpsc::Receiver};

use anchorite_wire::engine::{Event, Finish, FromEngine, Job, ToEngine};

use self::{model::Model, turns::Turns};
use crate::{
    Member, Pace,
    link::{self, Inbound, Link},
    outbox::Outbox,
};

/// Sizes the link's queues, which otherwise count KV blocks.
const MESSAGE_BYTES: usize = 32 << 10;

/// Returns when the cell has left.
pub fn serve_encodings(
    weights: &[u8],
    threads: usize,
    cell: Member,
    mut pace: impl Pace,
) -> io::Result<()> {
    let mut model = Model::open(weights, threads, cell.kv_bytes)?;
    let (sender, inbound) = link::channel(MESSAGE_BYTES);
    let link = Link::open(0, cell.stream, &sender, MESSAGE_BYTES)?;
    let mut inbox = Inbox { inbound, turns: Turns::default(), jobs: 0, ended: None };
    let (mut outbox, mut jobs_when_idle) = (Outbox::default(), 0);
    while inbox.ended.is_none() {
        // A cell that does not read holds up its own jobs, rather than filling our memory.
        let job = if link.is_congested() { None } else { inbox.turns.start_next() };
        if let Some(Job { id, spec, .. }) = job {
            outbox.progress(id, Some(Event::Started { cached_tokens: 0 }))?;
            link.send(outbox.take());
            let mut is_wanted = || inbox.read() && inbox.turns.is_running(id);
            let outcome = model.encode(&spec, &mut || pace.checkpoint(), &mut is_wanted)?;
            let finish = outcome.as_ref().err().copied().unwrap_or(Finish::Stop);
            outbox.progress(id, outcome.ok().map(Event::Vector))?;
            outbox.progress(id, Some(Event::Finished(finish)))?;
            link.send(outbox.take());
            anchorite_wipe::scrub_stack();
        } else {
            if inbox.turns.is_empty() && jobs_when_idle != inbox.jobs {
                jobs_when_idle = inbox.jobs;
                outbox.send(FromEngine::Idle { jobs: inbox.jobs })?;
                link.send(outbox.take());
            }
            pace.rest();
            inbox.wait();
        }
        inbox.read();
    }
    inbox.ended.unwrap_or(Ok(()))
}

struct Inbox {
    inbound: Receiver<Inbound>,
    turns: Turns,
    /// How many have come.
    jobs: u64,
    ended: Option<io::Result<()>>,
}

impl Inbox {
    /// Takes all that has come, and returns whether the cell is still there.
    fn read(&mut self) -> bool {
        while let Ok(next) = self.inbound.try_recv() {
            self.take(next);
        }
        self.ended.is_none()
    }

    fn wait(&mut self) {
        if let Ok(next) = self.inbound.recv() {
            self.take(next);
        }
    }

    fn take(&mut self, next: Inbound) {
        match next {
            Inbound::Message(_, ToEngine::Generate(job), _) => {
                self.jobs += 1;
                self.turns.add(*job);
            }
            Inbound::Message(_, ToEngine::Cancel(job), _) => self.turns.cancel(job),
            Inbound::Ended(_, outcome) => self.ended = Some(outcome),
            Inbound::Message(..) | Inbound::Sent | Inbound::Join(_) | Inbound::NoMoreJoins => {}
        }
    }
}
