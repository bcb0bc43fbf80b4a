//! Takes a request through the queue, and from its body to its jobs.

use std::{rc::Rc, time::Instant};

use anchorite_api::{Action, Context, Exchange, MAX_BODY_BYTES, Route};
use anchorite_protocol::{random, user_id};
use anchorite_wipe::heap_growth;
use anchorite_wire::engine::JobSpec;
use tokio::task;

use crate::{
    CellState,
    adapters::{self, Adapter, Choice},
    blocking::run_blocking_and_scrub,
    failure::Failure,
    http::{self, Request},
    memory::MIB,
    queue::{RunPermit, Stage},
    quota::Admitted,
    receipt::{self, ReceiptBuilder},
    user_quota::UserPermit,
};

pub struct Prepared {
    /// Its place among the tenant's models.
    pub model: usize,
    pub adapter: Option<Rc<Adapter>>,
    pub exchange: Exchange,
    pub jobs: Vec<JobSpec>,
    pub masks: Vec<Action>,
    pub receipt_builder: Option<ReceiptBuilder>,
    pub permits: Permits,
    /// The memory that it has taken.
    pub bytes: usize,
}

/// What a request holds of its tenant's quotas. Dropping this gives it back.
pub struct Permits {
    pub permit: RunPermit,
    pub admitted: Admission,
}

/// A request's place within its tenant's quotas, and within its user's.
pub struct Admission {
    _tenant: Admitted,
    user: UserPermit,
}

impl Admission {
    pub fn request(cell: &CellState, user: &str) -> Result<Self, Failure> {
        let (_tenant, id) = (cell.quotas.admit()?, user_id(user));
        let user = cell.user_quotas.admit(id, cell.access.quota_of(&id), Instant::now())?;
        Ok(Self { _tenant, user })
    }

    pub fn charge(&self, cell: &CellState, tokens: usize) {
        cell.quotas.charge(tokens);
        self.user.charge(tokens);
    }
}

impl Permits {
    /// Runs slow work on another thread. The permits move into a task of their own, since the work
    /// keeps running if the client leaves.
    pub async fn run_blocking<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(Self, T), Failure> {
        let task = task::spawn_local(async {
            run_blocking_and_scrub(work).await.map(|done| (self, done))
        });
        task.await.unwrap_or_else(|_| Err(Failure::internal()))
    }
}

/// What compiling grammars and tokenizing may take while they run.
fn working_bytes(body_bytes: usize) -> usize {
    (96 * MIB + 128 * body_bytes).min(384 * MIB)
}

pub async fn prepare(
    cell: &Rc<CellState>,
    route: Route,
    choice: Option<Choice>,
    request: Request,
    user: u64,
    admitted: Admission,
) -> Result<Prepared, Failure> {
    let wanted = receipt::wanted(request.headers())?;
    let mut body_memory = cell.quotas.room_for_body();
    let body = http::read_body(request, MAX_BODY_BYTES, Some(&mut body_memory)).await?;
    let (number, adapter) = match &choice {
        Some(Choice { id, .. }) => (id.model, Some(adapters::find(cell, *id).await?)),
        None => (cell.models.catalog.choose(route, &body)?, None),
    };
    let model = cell.models.served[number].tokenizer.model().await?;
    let permit =
        cell.unless_draining(cell.quotas.queue.acquire(user, working_bytes(body.len()))).await?;

    let context =
        Context { id: random(), created: cell.clock.now(), seed: u64::from_le_bytes(random()) };
    let text_bytes = body.trim_ascii().len();
    let work = move || {
        heap_growth(|| {
            let name = choice.as_ref().map(|choice| &*choice.name);
            let mut exchange = Exchange::begin_with(&model, name, route, &body, context)?;
            let route = route.in_receipts();
            let route =
                choice.and_then(|choice| route.with_adapter(choice.id.digest)).unwrap_or(route);
            let receipt_builder =
                wanted.map(|wanted| ReceiptBuilder::new(wanted, route, context, &body));
            exchange.first_masks().map(|masks| (exchange, masks, receipt_builder))
        })
    };
    let (mut permits, (outcome, grown)) = Permits { permit, admitted }.run_blocking(work).await?;
    // A refused request has cost about as much to read as one that runs.
    let (mut exchange, masks, receipt_builder) =
        outcome.inspect_err(|_| permits.admitted.charge(cell, text_bytes / 4))?;
    let jobs = exchange.take_jobs();
    let tokens = jobs.iter().map(|job| job.prompt.len()).sum();
    // So has one that needs only the tokenizer.
    permits.admitted.charge(cell, if jobs.is_empty() { text_bytes / 4 } else { tokens });
    // The engine gets a copy of each job and mask, and may ask for each block by name.
    let bytes = grown.max(0) as usize + 16 * tokens;
    permits.permit.hold(bytes)?;
    permits.permit.enter(Stage::Prepared);
    Ok(Prepared { model: number, adapter, exchange, jobs, masks, receipt_builder, permits, bytes })
}
