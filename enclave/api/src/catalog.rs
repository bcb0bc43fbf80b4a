//! The models of one tenant, and which of them a request means.

use anchorite_protocol::{ModelKind, adapter::Listed};
use anchorite_wire::model::Listing;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{ApiError, Model, Route, json::Field};

/// The second are the adapters that one request's client offers.
#[derive(Clone)]
pub struct Catalog(Vec<Listing>, Vec<Listed>);

impl Catalog {
    /// There is at least one.
    pub fn new(models: Vec<Listing>) -> Self {
        Self(models, Vec::new())
    }

    pub fn with_adapters(&self, adapters: Vec<Listed>) -> Self {
        Self(self.0.clone(), adapters)
    }

    fn adapter_entries(&self) -> impl Iterator<Item = Value> {
        self.1.iter().filter_map(|Listed { name, base, digest }| {
            let base = self.0.iter().find(|model| model.digest == *base)?;
            let own = Listing {
                name: name.clone(),
                aliases: Vec::new(),
                digest: *digest,
                ..base.clone()
            };
            let mut entry = entry(&own);
            // vLLM's word.
            entry["parent"] = base.name.clone().into();
            Some(entry)
        })
    }

    /// The place of the model that is to read this body. Whatever else is wrong with it, that model says.
    pub fn choose(&self, route: Route, body: &[u8]) -> Result<usize, ApiError> {
        #[derive(Deserialize)]
        struct Named {
            model: Option<String>,
        }
        if self.0.len() == 1 {
            return Ok(0);
        }
        match serde_json::from_slice(anchorite_text::without_bom(body)) {
            Ok(Named { model: Some(name) }) => self.find(&name),
            _ => Ok(self.0.iter().position(|model| route.is_for(model.kind)).unwrap_or(0)),
        }
    }

    fn find(&self, name: &str) -> Result<usize, ApiError> {
        let answers =
            |model: &Listing| model.name == name || model.aliases.iter().any(|it| it == name);
        self.0
            .iter()
            .position(answers)
            .ok_or_else(|| not_found(self.0.iter().map(|model| &model.name)))
    }

    /// The body of `GET /v1/models`.
    pub(crate) fn list(&self) -> Value {
        let models = self.0.iter().filter(|model| self.1.iter().all(|it| it.name != model.name));
        json!({"object": "list", "data": Vec::from_iter(models.map(entry).chain(self.adapter_entries()))})
    }

    /// The body of `GET /v1/models/{name}`.
    pub(crate) fn describe(&self, name: &str) -> Result<Value, ApiError> {
        let adapter = self.adapter_entries().find(|entry| entry["id"] == name);
        adapter.map_or_else(|| Ok(entry(&self.0[self.find(name)?])), Ok)
    }
}

fn entry(model: &Listing) -> Value {
    json!({
        "id": model.name, "object": "model", "created": 0, "owned_by": "anchorite",
        "kind": model.kind, "aliases": model.aliases, "digest": model.digest,
        // OpenRouter's word and vLLM's.
        "context_length": model.context_tokens, "max_model_len": model.context_tokens,
    })
}

fn not_found<'a>(served: impl Iterator<Item = &'a String>) -> ApiError {
    let served = Vec::from_iter(served.map(|name| format!("`{name}`"))).join(", ");
    let message = format!("No such model. This appliance serves {served}.");
    ApiError::new(404, "model_not_found", message).at("model")
}

/// Whether the request is for this model or the adapter on it, and the model for this route.
pub fn check_model(
    model: &Model,
    adapter: Option<&str>,
    route: Route,
    body: &Field,
) -> Result<(), ApiError> {
    let field = body.get("model");
    let is_own = |name: &str| match adapter {
        Some(adapter) => adapter == name,
        None => model.name == name || model.aliases.iter().any(|it| it == name),
    };
    if field.string()?.is_some_and(|name| !is_own(name)) {
        return Err(not_found([&model.name].into_iter()));
    }
    let own_route = match model.task.kind() {
        kind if route.is_for(kind) => return Ok(()),
        ModelKind::Chat => "a chat model, which answers at /v1/chat/completions",
        ModelKind::Embedding => "an embedding model, which answers at /v1/embeddings",
        ModelKind::Rerank => "a reranker, which answers at /v1/rerank",
    };
    let complaint = format!("is {}, {own_route}; /v1/models gives each model's kind", model.name);
    Err(ApiError::about("wrong_model_kind", &field.path, &complaint))
}
