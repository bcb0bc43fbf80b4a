//! Small models, a stand-in for the engine, and a client's view of a reply.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anchorite_api::{Action, Context, Exchange, Model, Route};
use anchorite_wire::chat::{CallFormat, ThinkFormat};
use anchorite_wire::engine::{Event, Finish, JobSpec, Pooling, Scored};
use anchorite_wire::model::{Embedding, ModelMetadata, Task};
use serde_json::{Value, json};

pub const CONTEXT: Context = Context { id: [7; 16], created: 1_709_251_199, seed: 99 };
pub const CONTEXT_TOKENS: u32 = 4096;
/// More than the tokenizers use, and no multiple of 32, as in real models.
pub const VOCAB_SIZE: u32 = 501;

pub const THINKS_AND_CALLS: &str = "<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Cork\"}}\n</tool_call>";

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn model_metadata(tokenizer: &str, template: Option<String>) -> ModelMetadata {
    ModelMetadata {
        tokenizer_json: std::fs::read(data(&format!("tokenizer_{tokenizer}.json"))).unwrap(),
        tokenizer_config_json: br#"{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}"#.into(),
        chat_template: template,
        stop_tokens: Vec::new(),
        context_tokens: CONTEXT_TOKENS,
        vocab_size: VOCAB_SIZE,
        ..ModelMetadata::default()
    }
}

pub fn template(name: &str) -> String {
    std::fs::read_to_string(data(&format!("templates/{name}.jinja"))).unwrap()
}

/// A model with this template, and with the conventions of the family that its name begins with.
pub fn family_metadata(tokenizer: &str, name: &str, template: String) -> ModelMetadata {
    use CallFormat::*;
    let mut metadata = model_metadata(tokenizer, Some(template));
    for (family, calls, thinking) in [
        ("gemma4", &[Gemma][..], ThinkFormat::Gemma),
        ("gpt", &[Harmony], ThinkFormat::Harmony),
        ("granite", &[Granite, Tagged], ThinkFormat::Granite),
        ("qwen3_coder", &[Tagged, Parameters], ThinkFormat::Tags),
    ] {
        if name.starts_with(family) {
            (metadata.conventions.calls, metadata.conventions.thinking) = (calls.into(), thinking);
        }
    }
    metadata
}

pub struct Server {
    pub model: Arc<Model>,
    pub route: Route,
    tokenizer: tokenizers::Tokenizer,
}

impl Server {
    pub fn chat(template_name: &str) -> Self {
        Self::at(Route::Chat, template_name)
    }

    pub fn completions() -> Self {
        Self::new(&model_metadata("bytes", None), Route::Completions)
    }

    /// A chat model, at another route.
    pub fn at(route: Route, template_name: &str) -> Self {
        Self::new(&family_metadata("bytes", template_name, template(template_name)), route)
    }

    /// A model with a context of 16 tokens, for the route of embeddings or of reranking. It has
    /// four dimensions, and frames an input with `<s>` and `</s>`.
    pub fn encoder(route: Route) -> Self {
        let (mut tokenizer, ids) = (read_json(&data("tokenizer_bytes.json")), Self::completions());
        tokenizer["post_processor"] = json!({"type": "BertProcessing", "cls": ["<s>", ids.id("<s>")], "sep": ["</s>", ids.id("</s>")]});
        let task = match route {
            Route::Rerank => Task::Score { lowercase: false },
            _ => Task::Embed(Embedding {
                dimensions: 4,
                pooling: Pooling::Mean,
                normalize: true,
                lowercase: false,
                prompts: [("query".into(), "q: ".into())].into(),
                default_prompt: String::new(),
            }),
        };
        let tokenizer_json = tokenizer.to_string().into();
        Self::new(
            &ModelMetadata {
                task,
                tokenizer_json,
                context_tokens: 16,
                ..model_metadata("bytes", None)
            },
            route,
        )
    }

    /// The reply, once the engine has given these vectors, last first.
    pub fn encoded(&self, fields: &Value, vectors: &[&[f32]]) -> Value {
        let mut exchange = self.begin(fields).unwrap();
        assert_eq!(exchange.take_jobs().len(), vectors.len());
        for (input, vector) in vectors.iter().enumerate().rev() {
            assert!(!exchange.is_done());
            for event in [
                Event::Started { cached_tokens: 0 },
                Event::Vector(vector.to_vec()),
                Event::Finished(Finish::Stop),
            ] {
                exchange.on_event(input, event).unwrap();
            }
        }
        assert!(exchange.is_done());
        serde_json::from_slice(&exchange.into_body()).unwrap()
    }

    pub fn new(text: &ModelMetadata, route: Route) -> Self {
        let tokenizer = tokenizers::Tokenizer::from_bytes(&text.tokenizer_json).unwrap();
        Self { model: Arc::new(Model::load("org/tiny", text).unwrap()), route, tokenizer }
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, false).unwrap().get_ids().to_vec()
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens, false).unwrap()
    }

    pub fn id(&self, token: &str) -> u32 {
        self.tokenizer.token_to_id(token).unwrap()
    }

    /// `fields` over a minimal request.
    pub fn body(&self, fields: &Value) -> Value {
        let base = match self.route {
            Route::Completions => json!({"model": "org/tiny", "prompt": "Rivers:"}),
            Route::Responses => json!({"input": "Name three rivers."}),
            Route::Messages => json!({"messages": [user("Name three rivers.")], "max_tokens": 999}),
            Route::Chat => json!({"model": "org/tiny", "messages": [user("Name three rivers.")]}),
            Route::Rerank => json!({"query": "sea"}),
            _ => json!({}),
        };
        with(&base, fields.clone())
    }

    /// The error is the `error` object that a client reads, with `status` added.
    pub fn begin_raw(&self, body: &[u8]) -> Result<Exchange, Value> {
        Exchange::begin(&self.model, self.route, body, CONTEXT).map_err(|error| {
            let body: Value = serde_json::from_str(&anchorite_api::error_body("", &error)).unwrap();
            with(&body["error"], json!({"status": error.status()}))
        })
    }

    pub fn begin(&self, fields: &Value) -> Result<Exchange, Value> {
        self.begin_raw(self.body(fields).to_string().as_bytes())
    }

    pub fn jobs(&self, fields: &Value) -> Vec<JobSpec> {
        self.begin(fields).unwrap().take_jobs()
    }

    pub fn job(&self, fields: &Value) -> JobSpec {
        self.jobs(fields).remove(0)
    }

    pub fn prompt(&self, fields: &Value) -> String {
        self.decode(&self.job(fields).prompt)
    }

    /// Asserts a 400 that names `param`, and returns it.
    #[track_caller]
    pub fn refuses(&self, fields: &Value, param: &str) -> Value {
        let Err(error) = self.begin(fields) else { panic!("accepted a bad {param}") };
        assert_eq!((&error["status"], &error["param"]), (&json!(400), &json!(param)), "{error}");
        error
    }

    /// Runs every choice to its end. `pick` gets the choice's tokens so far, and its mask.
    pub fn run(&self, fields: &Value, mut pick: impl FnMut(&[u32], &Mask) -> u32) -> Reply {
        let mut exchange = self.begin(fields).unwrap();
        let jobs = exchange.take_jobs();
        let streamed = exchange.streams();
        let mut seen = Seen { masks: vec![None; jobs.len()], ..Seen::default() };
        seen.take(exchange.first_masks().unwrap());
        for (choice, job) in jobs.iter().enumerate() {
            assert!(!exchange.is_done());
            let mut send =
                |seen: &mut Seen, event| seen.take(exchange.on_event(choice, event).unwrap());
            send(&mut seen, Event::Started { cached_tokens: 2 });
            for &token in job.prompt.iter().skip(1).filter(|_| job.score_prompt) {
                send(&mut seen, Event::PromptToken(scored(token, job)));
            }
            let mut tokens = Vec::new();
            let ending = loop {
                if seen.cancelled.contains(&choice) {
                    // The engine may run on for a moment.
                    send(&mut seen, Event::Token(scored(self.id("x"), job)));
                    break Finish::Cancelled;
                } else if tokens.last().is_some_and(|last| job.stop_tokens.contains(last)) {
                    break Finish::Stop;
                } else if tokens.len() == job.max_tokens as usize {
                    break Finish::Length;
                }
                let mask = Mask(seen.masks[choice].take());
                assert_eq!(mask.0.is_some(), job.constrained);
                let token = pick(&tokens, &mask);
                tokens.push(token);
                send(&mut seen, Event::Token(scored(token, job)));
            };
            send(&mut seen, Event::Finished(ending));
        }
        assert!(exchange.is_done());
        assert!(streamed || seen.chunks.is_empty());
        let bodies = seen.chunks.into_iter().chain(finish(exchange));
        Reply(bodies.map(|body| serde_json::from_str(&body).unwrap()).collect())
    }

    /// The model says `tokens`, then ends.
    pub fn script(&self, fields: &Value, tokens: &[u32]) -> Reply {
        self.run(fields, |done, mask| {
            let token = tokens.get(done.len()).copied().unwrap_or_else(|| self.id("</s>"));
            assert!(
                mask.allows(token),
                "{:?} after {:?}",
                self.decode(&[token]),
                self.decode(done)
            );
            token
        })
    }

    pub fn say(&self, fields: &Value, text: &str) -> Reply {
        self.script(fields, &self.encode(text))
    }

    /// The answer to `text`, having checked that neither streaming nor tokenization changes it.
    pub fn answer(&self, fields: &Value, text: &str) -> Answer {
        let answer = self.say(fields, text).answer(0);
        let streamed = with(fields, json!({"stream": true}));
        assert_eq!(self.say(&streamed, text).answer(0), answer);
        if fields["max_tokens"].is_null()
            && !["think>", "<|", "|>"].iter().any(|it| text.contains(it))
        {
            let letters: Vec<_> = text.chars().flat_map(|c| self.encode(&c.to_string())).collect();
            assert_eq!(self.script(&streamed, &letters).answer(0), answer);
        }
        answer
    }

    /// Whether the masks let the model say `text` and end.
    pub fn permits(&self, fields: &Value, text: &str) -> bool {
        let mut exchange = self.begin(fields).unwrap();
        let job = exchange.take_jobs().remove(0);
        exchange.first_masks().unwrap();
        exchange.on_event(0, Event::Started { cached_tokens: 0 }).unwrap();
        let mut tokens = self.encode(text).into_iter().chain([self.id("</s>")]);
        tokens.all(|token| exchange.on_event(0, Event::Token(scored(token, &job))).is_ok())
    }
}

/// A stream's last chunks, or else the reply's one body.
pub fn finish(mut exchange: Exchange) -> Vec<String> {
    if exchange.streams() {
        return exchange.last_events().into_iter().map(|event| event.data).collect();
    }
    vec![String::from_utf8(exchange.into_body()).unwrap()]
}

#[derive(Default)]
struct Seen {
    chunks: Vec<String>,
    masks: Vec<Option<Vec<u32>>>,
    cancelled: Vec<usize>,
}

impl Seen {
    fn take(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Send(event) => self.chunks.push(event.data),
                Action::Mask { choice, allowed } => {
                    assert_eq!(allowed.len() as u32, VOCAB_SIZE.div_ceil(32));
                    assert!(self.masks[choice].replace(allowed).is_none());
                }
                Action::Cancel { choice } => self.cancelled.push(choice),
            }
        }
    }
}

pub struct Mask(pub Option<Vec<u32>>);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        self.0.as_ref().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
    }

    pub fn tokens(&self) -> Vec<u32> {
        (0..VOCAB_SIZE).filter(|&token| self.allows(token)).collect()
    }
}

/// Alternatives are tokens 0, 1, … (`!`, `"`, …) with log probabilities -1, -2, ….
pub fn scored(token: u32, job: &JobSpec) -> Scored {
    let alternatives = (0..job.logprobs.unwrap_or(0)).map(|i| (i.into(), -1.0 - f32::from(i)));
    Scored { token, logprob: job.logprobs.map(|_| -0.5), alternatives: alternatives.collect() }
}

/// One body, or all chunks.
pub struct Reply(pub Vec<Value>);

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub content: String,
    pub reasoning: String,
    /// Id, name and arguments.
    pub calls: Vec<[String; 3]>,
    pub finish: String,
}

impl Reply {
    pub fn choices(&self, index: usize) -> impl Iterator<Item = &Value> {
        let all = self.0.iter().flat_map(|body| body["choices"].as_array().unwrap());
        all.filter(move |choice| choice["index"] == index)
    }

    /// Joins chunks as an SDK does.
    pub fn answer(&self, index: usize) -> Answer {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut answer = Answer::default();
        for choice in self.choices(index) {
            assert!(answer.finish.is_empty(), "a chunk after the last");
            let message = choice.get("delta").unwrap_or(&choice["message"]);
            answer.content += &text(choice.get("text").unwrap_or(&message["content"]));
            answer.reasoning += &text(&message["reasoning_content"]);
            answer.finish = text(&choice["finish_reason"]);
            for call in message["tool_calls"].as_array().into_iter().flatten() {
                let at = call["index"].as_u64().map_or(answer.calls.len(), |at| at as usize);
                if at == answer.calls.len() {
                    answer.calls.push(Default::default());
                }
                let parts =
                    [&call["id"], &call["function"]["name"], &call["function"]["arguments"]];
                for (joined, part) in answer.calls[at].iter_mut().zip(parts) {
                    *joined += &text(part);
                }
            }
        }
        answer
    }

    pub fn usage(&self) -> &Value {
        &self.0.last().unwrap()["usage"]
    }
}

impl Answer {
    pub fn text(&self) -> (&str, &str) {
        (&self.content, &self.finish)
    }

    pub fn calls(&self) -> Vec<(&str, &str)> {
        self.calls.iter().map(|[_, name, arguments]| (&**name, &**arguments)).collect()
    }
}

pub fn with(base: &Value, fields: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    merged
}

pub fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

pub fn tide() -> Value {
    tool("tide", json!({"type": "object", "properties": {"port": {"type": "string"}}}))
}

pub fn described_tide() -> Value {
    let function = json!({"name": "tide", "description": "High water", "parameters": tide()["function"]["parameters"]});
    json!({"type": "function", "function": function})
}

pub fn call(id: &str, arguments: &str) -> Value {
    let function = json!({"name": "tide", "arguments": arguments});
    let call = json!({"id": id, "type": "function", "function": function});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

pub fn format(schema: Value) -> Value {
    let holder = json!({"name": "v", "strict": true, "schema": schema});
    json!({"response_format": {"type": "json_schema", "json_schema": holder}})
}
