//! Runs one completion request, from its jobs to the last byte of its reply.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use anchorite_api::{Action, Exchange, Route};
use anchorite_protocol::usage::Totals;
use anchorite_wipe::heap_growth;
use anchorite_wire::engine::Event;
use bytes::Bytes;
use tokio::{
    task,
    time::{self, MissedTickBehavior},
};

use crate::{
    Cell,
    connection::Running,
    engine::Jobs,
    http::{self, Failure, Request, Response, Writer},
    lease::with_sealer,
    prepare::{Place, Prepared, prepare},
    queue::Stage,
    receipt::Witness,
    shaping,
};

/// A long reply is handed over in pieces, so that the request lasts until nearly all of it is sent.
const PIECE_BYTES: usize = 16 << 10;
/// What an event or a frame takes while it waits for a slow client.
const BACKLOG_BYTES: usize = 640;

/// Dropping this, as happens when the client leaves, stops the work.
struct Generation {
    cell: Rc<Cell>,
    exchange: Exchange,
    jobs: Jobs,
    witness: Option<Witness>,
    place: Place,
    /// The memory that the exchange and its jobs have taken.
    bytes: usize,
    /// Nothing, until the engine has taken the request.
    counted: Totals,
}

pub async fn answer(
    cell: &Rc<Cell>,
    route: Route,
    request: Request,
    user: &str,
    running: Running,
) -> Result<Response, Failure> {
    let admitted = cell.gate.admit()?;
    let clock = shaping::requested_clock(request.headers())?;
    let number = cell.gate.number_of(user);
    let Prepared { exchange, jobs, masks, witness, place, bytes } =
        prepare(cell, route, request, number, admitted).await?;
    cell.gate.charge(jobs.iter().map(|job| job.prompt.len()).sum());
    let scope =
        with_sealer(cell, |sealer| sealer.scope(user, exchange.cache_salt().unwrap_or_default()));
    let (jobs, counted) = (cell.engine.submit(number, scope, jobs), Totals::default());
    let mut generation =
        Generation { cell: cell.clone(), exchange, jobs, witness, place, bytes, counted };
    let mut chunks = generation.carry_out(masks);
    // Waiting for the first event lets an early failure have its own status.
    chunks.extend(cell.unless_draining(generation.step(0)).await??.chunks);
    generation.place.turn.enter(Stage::Running);

    if !generation.exchange.streams() {
        return whole(generation, running).await;
    }
    let (writer, response) = http::open("text/event-stream", None);
    let frames = chunks.iter().flat_map(|chunk| cell.shape().frames(Some(chunk))).collect();
    task::spawn_local(async move {
        stream(generation, frames, clock, writer).await;
        drop(running);
    });
    Ok(response)
}

async fn whole(mut generation: Generation, running: Running) -> Result<Response, Failure> {
    while !generation.exchange.is_done() {
        generation.step(0).await?;
    }
    let Generation { cell, exchange, mut witness, place, bytes, counted, .. } = generation;
    // With log probabilities the JSON is many times the size of what it is made from.
    let (mut place, (size, exchange)) = place.aside(|| (exchange.reply_bytes(), exchange)).await?;
    place.turn.hold(bytes + 2 * size.next_power_of_two())?;
    let write = move || {
        let mut chunks = exchange.finish();
        witness.iter_mut().for_each(|witness| witness.see(&chunks));
        (chunks.pop().unwrap_or_default(), witness)
    };
    let (Place { mut turn, admitted }, (json, witness)) = place.aside(write).await?;
    let mut body = cell.shape().body(json, witness.map(|witness| witness.sign(&cell, counted)));
    turn.hold(body.len())?;
    turn.enter(Stage::Sending);
    drop(admitted);

    let (writer, response) = http::open("application/json", Some(body.len()));
    task::spawn_local(async move {
        while !body.is_empty()
            && writer.write(body.split_to(PIECE_BYTES.min(body.len()))).await.is_some()
        {}
        writer.finish().await;
        drop((running, turn));
    });
    Ok(response)
}

struct Step {
    chunks: Vec<String>,
    was_token: bool,
}

impl Generation {
    /// Safe to cancel. `unsent` frames are waiting for the client.
    async fn step(&mut self, unsent: usize) -> Result<Step, Failure> {
        let lost = || {
            Failure::unavailable(
                "engine_failed",
                "the tenant's engine ended during this request; send it again",
            )
        };
        let (choice, event) = self.jobs.next().await.ok_or_else(lost)?;
        let was_token = matches!(event, Event::Token(_));
        self.cell.gate.charge(was_token.into());
        // What crosses into and out of the exchange is a copy, so that the measure stays exact.
        let (made, grown) = heap_growth(|| self.exchange.on_event(choice, event.clone()));
        let actions = made.clone()?;
        self.bytes = self.bytes.saturating_add_signed(grown + heap_growth(|| drop(made)).1);
        self.cell.tally.grow(self.counted, self.exchange.usage());
        self.counted = self.exchange.usage();
        self.place.turn.hold(self.bytes + BACKLOG_BYTES * (unsent + self.jobs.backlog()))?;
        Ok(Step { chunks: self.carry_out(actions), was_token })
    }

    /// Returns the chunks for the client.
    fn carry_out(&mut self, actions: Vec<Action>) -> Vec<String> {
        let mut chunks = Vec::new();
        for action in actions {
            match action {
                Action::Chunk(chunk) => chunks.push(chunk),
                Action::Mask { choice, allowed } => self.jobs.mask(choice, allowed),
                Action::Cancel { choice } => self.jobs.cancel(choice),
            }
        }
        if let Some(witness) = &mut self.witness {
            witness.see(&chunks);
        }
        chunks
    }
}

async fn stream(
    mut generation: Generation,
    mut frames: VecDeque<Bytes>,
    clock: Option<Duration>,
    client: Writer,
) -> Option<()> {
    let shape = generation.cell.shape();
    let mut ticks = time::interval(clock.unwrap_or(Duration::from_secs(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let last_event = loop {
        while clock.is_none()
            && let Some(frame) = frames.pop_front()
        {
            client.write(frame).await?;
        }
        if generation.exchange.is_done() {
            let chunks = generation.exchange.finish();
            frames.extend(chunks.iter().flat_map(|chunk| shape.frames(Some(chunk))));
            if let Some(mut witness) = generation.witness {
                witness.see(&chunks);
                let receipt = witness.sign(&generation.cell, generation.counted);
                frames.extend(shape.receipt_frames(&receipt));
            }
            break "[DONE]".into();
        }
        tokio::select! {
            biased;
            () = client.abandoned() => return None,
            _ = ticks.tick(), if clock.is_some() => client.write(frames.pop_front().unwrap_or_else(shaping::filler)).await?,
            step = generation.step(frames.len()) => match step {
                // A token whose text is held back must look like any other.
                Ok(step) if step.was_token && step.chunks.is_empty() => frames.extend(shape.frames(None)),
                Ok(step) => frames.extend(step.chunks.iter().flat_map(|chunk| shape.frames(Some(chunk)))),
                Err(failure) => {
                    generation.cell.tally.refuse(&failure);
                    break failure.error.to_json();
                }
            },
        }
    };
    // After an error the engine must not work on while a slow client reads.
    drop(generation.jobs);
    frames.extend(shape.frames(Some(&last_event)));
    for frame in frames {
        if clock.is_some() {
            ticks.tick().await;
        }
        client.write(frame).await?;
    }
    client.finish().await
}
