//! One request as the cell sees it, from its body to the last event of its reply.

use std::{io, sync::Arc};

use anchorite_protocol::usage::Totals;
use anchorite_wire::engine::{Event, JobSpec};

use crate::{
    ApiError, Context, Model, Route, ServerEvent,
    dialect::Renderer,
    generation::Generation,
    json::{self, Budget, Field},
    limits::MAX_BODY_BYTES,
    run::Order,
};

/// What the cell must do next.
#[derive(Clone)]
pub enum Action {
    /// Send this to the client.
    Send(ServerEvent),
    /// Tell the engine which tokens this choice may have next.
    Mask { choice: usize, allowed: Vec<u32> },
    /// End this choice's job. Its `Finished` event is still awaited.
    Cancel { choice: usize },
}

impl Action {
    fn order(choice: usize, order: Order) -> Self {
        match order {
            Order::Mask(allowed) => Self::Mask { choice, allowed },
            Order::Cancel => Self::Cancel { choice },
        }
    }
}

pub struct Exchange {
    generation: Generation,
    renderer: Box<dyn Renderer>,
}

impl Exchange {
    pub fn begin(
        model: &Arc<Model>,
        route: Route,
        body: &[u8],
        context: Context,
    ) -> Result<Self, ApiError> {
        if body.len() > MAX_BODY_BYTES {
            let message = format!("The body is over the limit of {MAX_BODY_BYTES} bytes.");
            return Err(ApiError::new(413, "request_too_large", message));
        }
        let mut budget = Budget::default();
        let body = json::parse_body(body, &mut budget)?;
        let (request, renderer) =
            route.dialect().parse(&Field::root(&body), &mut budget, model, context)?;
        Ok(Self { generation: Generation::new(model, request, context.created)?, renderer })
    }

    /// One job for each choice, in order.
    pub fn take_jobs(&mut self) -> Vec<JobSpec> {
        self.generation.take_jobs()
    }

    pub fn streams(&self) -> bool {
        self.generation.options.stream
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.generation.options.cache_salt.as_deref()
    }

    /// The masks that constrained jobs wait for before their first token.
    pub fn first_masks(&mut self) -> Result<Vec<Action>, ApiError> {
        let masks = self.generation.first_masks()?.into_iter().enumerate();
        Ok(masks.filter_map(|(choice, mask)| Some(Action::order(choice, mask?))).collect())
    }

    /// After an error the reply cannot go on, and the cell cancels every job.
    pub fn on_event(&mut self, choice: usize, event: Event) -> Result<Vec<Action>, ApiError> {
        let outcome = self.generation.on_event(choice, event)?;
        let order = outcome.order.map(|order| Action::order(choice, order));
        let events = outcome.events.iter().flat_map(|event| self.renderer.event(event));
        Ok(order.into_iter().chain(events.map(Action::Send)).collect())
    }

    /// What the request has used so far.
    pub fn usage(&self) -> Totals {
        let usage = &self.generation.usage;
        Totals {
            requests: 1,
            prompt_tokens: usage.prompt as u64,
            cached_tokens: usage.cached as u64,
            completion_tokens: usage.completion as u64,
        }
    }

    pub fn is_done(&self) -> bool {
        self.generation.is_done()
    }

    /// The events that follow a stream's last token, and come before any receipt.
    pub fn last_events(&mut self) -> Vec<ServerEvent> {
        self.renderer.last_events(&self.generation.usage)
    }

    /// Ends a stream that is whole, after any receipt.
    pub fn terminator(&self) -> Option<ServerEvent> {
        self.renderer.terminator()
    }

    /// Ends a stream that has failed.
    pub fn error_event(&mut self, error: &ApiError) -> ServerEvent {
        self.renderer.error_event(error)
    }

    /// The length of [`Self::into_body`], without the memory that it takes.
    pub fn body_bytes(&self) -> usize {
        self.write_whole(Counter(0)).0
    }

    /// A reply that is not streamed: one JSON object.
    pub fn into_body(self) -> Vec<u8> {
        self.write_whole(Vec::new())
    }

    fn write_whole<W: io::Write>(&self, mut out: W) -> W {
        let Self { generation, renderer } = self;
        let written = renderer.write_whole(&generation.choices(), &generation.usage, &mut out);
        written.expect("memory takes any write, and every key of a reply is a string");
        out
    }
}

struct Counter(usize);

impl io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
