//! Runs one request, from its jobs to the last byte of its reply.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use anchorite_api::{Action, Exchange, Route, ServerEvent};
use anchorite_protocol::{Bearer, usage::Totals};
use anchorite_wipe::heap_growth;
use anchorite_wire::engine::Event;
use bytes::Bytes;
use tokio::{
    task,
    time::{self, MissedTickBehavior},
};

use crate::{
    CellState,
    adapters::Choice,
    connection::Running,
    failure::Failure,
    http::{self, Request, Response, Writer},
    jobs::Jobs,
    lease,
    prepare::{Admission, Permits, Prepared, prepare},
    queue::Stage,
    receipt::ReceiptBuilder,
    shaping,
};

/// A long reply is handed over in pieces, so that the request lasts until nearly all of it is sent.
const PIECE_BYTES: usize = 16 << 10;
/// What an event or a frame takes while it waits for a slow client.
const BACKLOG_BYTES: usize = 640;
/// How long a revoked client has to read why its stream ends.
const REVOKED_WAIT: Duration = Duration::from_millis(500);

/// Dropping this, as happens when the client leaves, stops the work.
struct InFlight {
    cell: Rc<CellState>,
    bearer: Bearer,
    model: usize,
    exchange: Exchange,
    jobs: Jobs,
    receipt_builder: Option<ReceiptBuilder>,
    permits: Permits,
    /// The memory that the exchange and its jobs have taken.
    bytes: usize,
    /// The usage that the tenant has been charged so far. It stays zero until the engine's first event.
    counted: Totals,
}

pub async fn answer(
    cell: &Rc<CellState>,
    route: Route,
    choice: Option<Choice>,
    request: Request,
    bearer: &Bearer,
    running: Running,
) -> Result<Response, Failure> {
    let user = &bearer.grant.user;
    let admitted = Admission::request(cell, user)?;
    let clock = shaping::requested_clock(request.headers())?;
    let number = cell.quotas.number_of(user);
    let digest = choice.as_ref().map(|choice| choice.id.digest);
    let Prepared { model, adapter, exchange, jobs, masks, receipt_builder, permits, bytes } =
        prepare(cell, route, choice, request, number, admitted).await?;
    let scope = lease::scope(cell, model, digest, &bearer.grant, &exchange);
    let jobs = cell.models.served[model].engine.submit(number, scope, adapter, jobs);
    let counted = Totals::default();
    let mut in_flight = InFlight {
        cell: cell.clone(),
        bearer: bearer.clone(),
        model,
        exchange,
        jobs,
        receipt_builder,
        permits,
        bytes,
        counted,
    };
    let mut events = in_flight.carry_out(masks);
    // Waiting for the first event lets an early failure have its own status.
    if !in_flight.exchange.is_done() {
        events.extend(cell.unless_draining(in_flight.step(0)).await??.events);
    }
    in_flight.permits.permit.enter(Stage::Running);

    if !in_flight.exchange.streams() {
        return whole(in_flight, running).await;
    }
    let (writer, mut response) = http::open("text/event-stream", None);
    let start = in_flight.receipt_builder.as_ref().and_then(|it| it.start(cell, model, user));
    response.headers_mut().extend(start);
    let frames = cell.padding().frames(&events).into();
    let (cell, bearer) = (cell.clone(), bearer.clone());
    task::spawn_local(async move {
        let cut_off = async {
            cell.access.revoked(&bearer).await;
            time::sleep(REVOKED_WAIT).await;
        };
        tokio::select! {
            _ = stream(in_flight, frames, clock, writer) => {}
            () = cut_off => {}
        }
        drop(running);
    });
    Ok(response)
}

async fn whole(mut in_flight: InFlight, running: Running) -> Result<Response, Failure> {
    while !in_flight.exchange.is_done() {
        in_flight.step(0).await?;
    }
    let InFlight {
        cell,
        bearer,
        model,
        exchange,
        mut receipt_builder,
        permits,
        bytes,
        counted,
        ..
    } = in_flight;
    // With log probabilities the JSON is many times the size of what it is made from.
    let (mut permits, (size, exchange)) =
        permits.run_blocking(|| (exchange.body_bytes(), exchange)).await?;
    permits.permit.hold(bytes + 2 * size.next_power_of_two())?;
    let write = move || {
        let json = exchange.into_body();
        receipt_builder.iter_mut().for_each(|receipt_builder| receipt_builder.add(&json));
        (json, receipt_builder)
    };
    let (Permits { mut permit, admitted }, (json, receipt_builder)) =
        permits.run_blocking(write).await?;
    permit.hold(json.len().next_power_of_two())?;
    let start = receipt_builder.as_ref().and_then(|it| it.start(&cell, model, &bearer.grant.user));
    let mut body = cell.padding().body(
        json,
        receipt_builder.map(|receipt_builder| receipt_builder.sign(&cell, model, counted)),
    );
    permit.enter(Stage::Sending);
    drop(admitted);

    let (writer, mut response) = http::open("application/json", Some(body.len()));
    response.headers_mut().extend(start);
    task::spawn_local(async move {
        while !body.is_empty()
            && writer.write(body.split_to(PIECE_BYTES.min(body.len()))).await.is_some()
        {}
        writer.finish().await;
        drop((running, permit));
    });
    Ok(response)
}

struct Step {
    events: Vec<ServerEvent>,
    was_token: bool,
}

impl InFlight {
    /// Handles the engine's next event. `unsent` counts the frames that wait for the client, whose
    /// memory is charged too. Safe to cancel.
    async fn step(&mut self, unsent: usize) -> Result<Step, Failure> {
        let lost = || {
            Failure::unavailable(
                "engine_failed",
                "the tenant's engine ended during this request; send it again",
            )
        };
        let (choice, progress) = tokio::select! {
            biased;
            () = self.cell.access.revoked(&self.bearer) => return Err(Failure::revoked()),
            next = self.jobs.next() => next.ok_or_else(lost)?,
        };
        let was_token = matches!(progress, Event::Token(_));
        self.permits.admitted.charge(&self.cell, was_token.into());
        // `self.bytes` follows the heap's growth inside the exchange. The event and the actions are
        // copied in and out, so that memory which is allocated or freed elsewhere is not counted.
        let (made, grown) = heap_growth(|| self.exchange.on_event(choice, progress.clone()));
        let actions = made.clone()?;
        self.bytes = self.bytes.saturating_add_signed(grown + heap_growth(|| drop(made)).1);
        // A request is counted as it goes, so it does not matter how it ends.
        let used = self.exchange.usage().since(self.counted);
        self.cell.models.served[self.model].unreported.borrow_mut().add(used);
        self.cell.user_totals.add(Some(&self.bearer.grant.user), self.model, used);
        self.counted = self.exchange.usage();
        self.permits.permit.hold(self.bytes + BACKLOG_BYTES * (unsent + self.jobs.backlog()))?;
        Ok(Step { events: self.carry_out(actions), was_token })
    }

    /// Returns the events for the client.
    fn carry_out(&mut self, actions: Vec<Action>) -> Vec<ServerEvent> {
        let mut events = Vec::new();
        for action in actions {
            match action {
                Action::Send(event) => events.push(event),
                Action::Mask { choice, allowed } => self.jobs.mask(choice, allowed),
                Action::Cancel { choice } => self.jobs.cancel(choice),
            }
        }
        if let Some(receipt_builder) = &mut self.receipt_builder {
            events.iter().for_each(|event| receipt_builder.add(event.data.as_bytes()));
        }
        events
    }
}

async fn stream(
    mut in_flight: InFlight,
    mut frames: VecDeque<Bytes>,
    clock: Option<Duration>,
    client: Writer,
) -> Option<()> {
    let padding = in_flight.cell.padding();
    let mut ticks = time::interval(clock.unwrap_or(Duration::from_secs(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let last_events = loop {
        while clock.is_none()
            && let Some(frame) = frames.pop_front()
        {
            client.write(frame).await?;
        }
        if in_flight.exchange.is_done() {
            let last = in_flight.exchange.last_events().into_iter().map(Action::Send).collect();
            frames.extend(padding.frames(&in_flight.carry_out(last)));
            if let Some(receipt_builder) = in_flight.receipt_builder {
                let receipt =
                    receipt_builder.sign(&in_flight.cell, in_flight.model, in_flight.counted);
                frames.extend(padding.receipt_frames(&receipt));
            }
            break Vec::from_iter(in_flight.exchange.terminator());
        }
        tokio::select! {
            biased;
            () = client.abandoned() => return None,
            _ = ticks.tick(), if clock.is_some() => client.write(frames.pop_front().unwrap_or_else(shaping::filler)).await?,
            step = in_flight.step(frames.len()) => match step {
                // A token whose text is held back must look like any other.
                Ok(step) if step.was_token && step.events.is_empty() => frames.extend(padding.silence()),
                Ok(step) => frames.extend(padding.frames(&step.events)),
                Err(failure) => {
                    in_flight.cell.tally.refuse(&failure);
                    break in_flight.exchange.error_events(&failure.error);
                }
            },
        }
    };
    // After an error the engine must not work on while a slow client reads.
    drop((in_flight.jobs, in_flight.exchange));
    frames.extend(padding.frames(&last_events));
    for frame in frames {
        if clock.is_some() {
            ticks.tick().await;
        }
        client.write(frame).await?;
    }
    client.finish().await
}
