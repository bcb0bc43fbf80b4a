//! A dialect is one wire shape of the API. Only dialects know the names of fields and events.

pub mod openai;

use std::{io, sync::Arc};

use anchorite_protocol::receipt;

use crate::{
    ApiError, Model,
    json::{Budget, Field},
    reply::{Delta, Event, Usage},
    request::Request,
};

/// What a request needs from outside, so that this crate reads no clock and no randomness.
#[derive(Clone, Copy)]
pub struct Context {
    pub id: [u8; 16],
    /// Seconds since 1970.
    pub created: u64,
    /// Used if the request has none.
    pub seed: u64,
}

/// One server-sent event. The cell frames and pads it.
#[derive(Clone)]
pub struct ServerEvent {
    /// For an `event:` line.
    pub name: Option<&'static str>,
    /// One line, without a line break.
    pub data: String,
}

pub trait Dialect {
    /// Reads a request, and makes the renderer of its reply. JSON that is nested in a string must be
    /// charged to `budget` before it is parsed.
    fn parse<'a>(
        &self,
        body: &Field<'a>,
        budget: &mut Budget,
        model: &Arc<Model>,
        context: Context,
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError>;

    /// The body of a refusal.
    fn error_body(&self, error: &ApiError) -> String;

    /// How a receipt names this dialect's route.
    fn receipt_route(&self) -> receipt::Route;
}

/// Writes one reply.
///
/// A stream is the renderings of its events, then its last events, any receipt, and its terminator.
/// One that fails ends in its error event instead.
pub trait Renderer: Send {
    fn event(&mut self, event: &Event) -> Vec<ServerEvent>;

    fn last_events(&mut self, usage: &Usage) -> Vec<ServerEvent>;

    /// A receipt covers every event but this one.
    fn terminator(&self) -> Option<ServerEvent>;

    fn error_event(&mut self, error: &ApiError) -> ServerEvent;

    /// Writes a reply that is not streamed, as one JSON object on one line.
    fn write_whole(
        &self,
        choices: &[&Delta],
        usage: &Usage,
        out: &mut dyn io::Write,
    ) -> io::Result<()>;
}
