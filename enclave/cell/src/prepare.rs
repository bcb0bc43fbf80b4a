//! Takes a request through the queue, and from its body to its jobs.

use std::rc::Rc;

use anchorite_api::{Action, Context, Exchange, MAX_BODY_BYTES, Route};
use anchorite_protocol::random;
use anchorite_wipe::heap_growth;
use anchorite_wire::engine::JobSpec;
use tokio::task;

use crate::{
    Cell,
    http::{self, Failure, Request},
    memory::MIB,
    queue::{Stage, Turn},
    quota::Admitted,
    receipt::{self, Witness},
    text::aside,
};

pub struct Prepared {
    pub exchange: Exchange,
    pub jobs: Vec<JobSpec>,
    pub masks: Vec<Action>,
    pub witness: Option<Witness>,
    pub place: Place,
    /// The memory that it has taken.
    pub bytes: usize,
}

pub struct Place {
    pub turn: Turn,
    pub admitted: Admitted,
}

impl Place {
    /// Runs slow work on another thread. That goes on if the client leaves, so it keeps the place.
    pub async fn aside<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(Self, T), Failure> {
        let task = task::spawn_local(async { aside(work).await.map(|done| (self, done)) });
        task.await.unwrap_or_else(|_| Err(Failure::internal()))
    }
}

/// What compiling grammars and tokenizing may take while they run.
fn working_bytes(body_bytes: usize) -> usize {
    (96 * MIB + 128 * body_bytes).min(384 * MIB)
}

pub async fn prepare(
    cell: &Rc<Cell>,
    route: Route,
    request: Request,
    user: u64,
    admitted: Admitted,
) -> Result<Prepared, Failure> {
    let wants_receipt = receipt::is_wanted(request.headers())?;
    let mut body_memory = cell.gate.room_for_body();
    let body = http::read_body(request, MAX_BODY_BYTES, Some(&mut body_memory)).await?;
    let model = cell.text.model().await?;
    let turn = cell.unless_draining(cell.gate.queue.turn(user, working_bytes(body.len()))).await?;

    let context =
        Context { id: random(), created: cell.clock.now(), seed: u64::from_le_bytes(random()) };
    let text_bytes = body.trim_ascii().len();
    let work = move || {
        heap_growth(|| {
            let mut exchange = Exchange::begin(&model, route, &body, context)?;
            let witness = wants_receipt.then(|| Witness::new(route, context, &body));
            exchange.first_masks().map(|masks| (exchange, masks, witness))
        })
    };
    let (mut place, (outcome, grown)) = Place { turn, admitted }.aside(work).await?;
    // A refused request has cost about as much to read as one that runs.
    let (mut exchange, masks, witness) =
        outcome.inspect_err(|_| cell.gate.charge(text_bytes / 4))?;
    let jobs = exchange.take_jobs();
    // The engine gets a copy of each job and mask, and may ask for each block by name.
    let bytes = grown.max(0) as usize + jobs.iter().map(|job| 16 * job.prompt.len()).sum::<usize>();
    place.turn.hold(bytes)?;
    place.turn.enter(Stage::Prepared);
    Ok(Prepared { exchange, jobs, masks, witness, place, bytes })
}
