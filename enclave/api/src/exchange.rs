//! One request as the cell sees it, from its body to the last event of its reply.

use std::{io, sync::Arc};

use anchorite_protocol::{Hex, usage::Totals};
use anchorite_wire::engine::{Event, JobSpec};
use serde_json::Value;

use crate::{
    ApiError, Context, Model, Route, ServerEvent, catalog,
    dialect::{
        Dialect, Names, Renderer, messages::Messages, openai, responses::Responses, tokens, vectors,
    },
    encoding::Batch,
    generation::Generation,
    json::{self, Budget, Field},
    limits::MAX_BODY_BYTES,
    run::{Order, out_of_turn},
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

pub struct Exchange(Work);

enum Work {
    Generate(Box<Generation>, Box<dyn Renderer>),
    Encode(Batch, vectors::Reply),
    /// The tokenizer alone has answered.
    Answered(Value),
}

impl Exchange {
    pub fn begin(
        model: &Arc<Model>,
        route: Route,
        body: &[u8],
        context: Context,
    ) -> Result<Self, ApiError> {
        Self::begin_with(model, None, route, body, context)
    }

    /// `adapter` is the name of the one that is to run on the model, if any.
    pub fn begin_with(
        model: &Arc<Model>,
        adapter: Option<&str>,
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
        let (body, budget) = (&Field::root(&body), &mut budget);
        catalog::check_model(model, adapter, route, body)?;
        let id = route.in_receipts().reply_id(Hex(context.id));
        let mut generate = |dialect: &dyn Dialect| {
            let names = Names { reply: id.clone(), model: adapter.unwrap_or(&model.name).into() };
            let (request, renderer) = dialect.parse(body, budget, model, context, names)?;
            Ok(Work::Generate(Generation::new(model, request, context.created)?.into(), renderer))
        };
        let encode = |(batch, reply)| Work::Encode(batch, reply);
        let work = match route {
            Route::Chat => generate(&openai::Kind::Chat),
            Route::Completions => generate(&openai::Kind::Text),
            Route::Responses => generate(&Responses),
            Route::Messages => generate(&Messages),
            Route::Embeddings => vectors::embeddings(body, model, id).map(encode),
            Route::Rerank => vectors::rerank(body, model, id).map(encode),
            Route::CountTokens => tokens::count(body, model, context).map(Work::Answered),
            Route::Tokenize => tokens::tokenize(body, budget, model, context).map(Work::Answered),
            Route::Detokenize => tokens::detokenize(body, model).map(Work::Answered),
        };
        work.map(Self)
    }

    /// One job for each choice or input, in order.
    pub fn take_jobs(&mut self) -> Vec<JobSpec> {
        match &mut self.0 {
            Work::Generate(generation, _) => generation.take_jobs(),
            Work::Encode(batch, _) => batch.take_jobs(),
            Work::Answered(_) => Vec::new(),
        }
    }

    pub fn streams(&self) -> bool {
        matches!(&self.0, Work::Generate(generation, _) if generation.options.stream)
    }

    pub fn cache_salt(&self) -> Option<&str> {
        let Work::Generate(generation, _) = &self.0 else { return None };
        generation.options.cache_salt.as_deref()
    }

    /// Whom the application says that it asks for.
    pub fn end_user(&self) -> Option<&str> {
        let Work::Generate(generation, _) = &self.0 else { return None };
        generation.options.end_user.as_deref()
    }

    /// The masks that constrained jobs wait for before their first token.
    pub fn first_masks(&mut self) -> Result<Vec<Action>, ApiError> {
        let Work::Generate(generation, _) = &mut self.0 else { return Ok(Vec::new()) };
        let masks = generation.first_masks()?.into_iter().enumerate();
        Ok(masks.filter_map(|(choice, mask)| Some(Action::order(choice, mask?))).collect())
    }

    /// After an error the reply cannot go on, and the cell cancels every job.
    pub fn on_event(&mut self, choice: usize, event: Event) -> Result<Vec<Action>, ApiError> {
        match &mut self.0 {
            Work::Generate(generation, renderer) => {
                let outcome = generation.on_event(choice, event)?;
                let order = outcome.order.map(|order| Action::order(choice, order));
                let events = outcome.events.iter().flat_map(|event| renderer.event(event));
                Ok(order.into_iter().chain(events.map(Action::Send)).collect())
            }
            Work::Encode(batch, _) => batch.on_event(choice, event).map(|()| Vec::new()),
            Work::Answered(_) => Err(out_of_turn()),
        }
    }

    /// What the request has used so far.
    pub fn usage(&self) -> Totals {
        let usage = match &self.0 {
            Work::Generate(generation, _) => &generation.usage,
            Work::Encode(batch, _) => &batch.usage,
            Work::Answered(_) => return Totals::default(),
        };
        Totals {
            requests: 1,
            prompt_tokens: usage.prompt as u64,
            cached_tokens: usage.cached as u64,
            completion_tokens: usage.completion as u64,
        }
    }

    pub fn is_done(&self) -> bool {
        match &self.0 {
            Work::Generate(generation, _) => generation.is_done(),
            Work::Encode(batch, _) => batch.is_done(),
            Work::Answered(_) => true,
        }
    }

    /// The events that follow a stream's last token, and come before any receipt.
    pub fn last_events(&mut self) -> Vec<ServerEvent> {
        let Work::Generate(generation, renderer) = &mut self.0 else { return Vec::new() };
        renderer.last_events(&generation.usage)
    }

    /// Ends a stream that is whole, after any receipt.
    pub fn terminator(&self) -> Option<ServerEvent> {
        let Work::Generate(_, renderer) = &self.0 else { return None };
        Some(renderer.terminator())
    }

    /// End a stream that has failed.
    pub fn error_events(&mut self, error: &ApiError) -> Vec<ServerEvent> {
        let Work::Generate(_, renderer) = &mut self.0 else { return Vec::new() };
        renderer.error_events(error)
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
        let written = match &self.0 {
            Work::Generate(generation, renderer) => {
                renderer.write_whole(&generation.choices(), &generation.usage, &mut out)
            }
            Work::Encode(batch, reply) => reply.write(batch, &mut out),
            Work::Answered(answer) => write!(out, "{answer}"),
        };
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
