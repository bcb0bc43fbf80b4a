//! A dialect is one wire shape of the API. Only dialects know the names of fields and events.

mod fields;
pub mod messages;
pub mod openai;
pub mod responses;
pub mod tokens;
pub mod vectors;

use std::{io, sync::Arc};

use serde_json::{Value, json};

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

/// What a reply calls itself, and the model or adapter that gave it.
pub struct Names {
    pub reply: String,
    pub model: String,
}

/// One server-sent event. The cell frames and pads it.
#[derive(Clone)]
pub struct ServerEvent {
    /// For an `event:` line.
    pub name: Option<&'static str>,
    /// One line, without a line break.
    pub data: String,
}

impl ServerEvent {
    fn done() -> Self {
        Self { name: None, data: "[DONE]".into() }
    }

    /// An event whose data starts with its name, as `type`. Readers of receipts rely on that.
    fn named(name: &'static str, fields: impl IntoIterator<Item = Value>) -> Self {
        let data = fields.into_iter().fold(json!({"type": name}), merged);
        Self { name: Some(name), data: data.to_string() }
    }
}

/// The members of both objects.
fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(members), Value::Object(more)) = (object.as_object_mut(), more) {
        members.extend(more);
    }
    object
}

impl Context {
    /// Unique to one part of one reply.
    fn part_id(&self, prefix: &str, index: usize) -> String {
        format!("{prefix}_{:016x}{index:08x}", u128::from_be_bytes(self.id) as u64)
    }
}

/// A dialect for generating text.
pub trait Dialect {
    /// Reads a request, and makes the renderer of its reply. JSON that is nested in a string must be
    /// charged to `budget` before it is parsed.
    fn parse<'a>(
        &self,
        body: &Field<'a>,
        budget: &mut Budget,
        model: &Arc<Model>,
        context: Context,
        names: Names,
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError>;
}

/// Writes one reply.
///
/// A stream is the renderings of its events, then its last events, any receipt, and its terminator.
/// One that fails ends in its error events instead.
pub trait Renderer: Send {
    fn event(&mut self, event: &Event) -> Vec<ServerEvent>;

    fn last_events(&mut self, usage: &Usage) -> Vec<ServerEvent>;

    /// A receipt covers every event but this one.
    fn terminator(&self) -> ServerEvent;

    fn error_events(&mut self, error: &ApiError) -> Vec<ServerEvent>;

    /// Writes a reply that is not streamed, as one JSON object on one line.
    fn write_whole(
        &self,
        choices: &[&Delta],
        usage: &Usage,
        out: &mut dyn io::Write,
    ) -> io::Result<()>;
}
