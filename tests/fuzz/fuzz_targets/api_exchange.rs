#![no_main]

use std::sync::{Arc, LazyLock};

use anchorite_api::{Context, Exchange, Model, Route};
use anchorite_wire::chat::{CallFormat, Conventions, ThinkFormat};
use anchorite_wire::engine::{Event, Finish, Pooling, Scored};
use anchorite_wire::model::{Embedding, ModelMetadata, Task};

macro_rules! data {
    ($name:literal) => {
        include_str!(concat!("../../../enclave/api/tests/data/", $name))
    };
}

static MODELS: LazyLock<[Arc<Model>; 10]> = LazyLock::new(|| {
    let (bytes, pieces) = (data!("tokenizer_bytes.json"), data!("tokenizer_pieces.json"));
    let embedding = Embedding {
        dimensions: 4,
        pooling: Pooling::Mean,
        normalize: true,
        lowercase: false,
        prompts: Default::default(),
        default_prompt: String::new(),
    };
    let families = [
        (bytes, data!("templates/qwen3.jinja"), Task::Generate),
        (bytes, data!("templates/smollm2.jinja"), Task::Generate),
        (bytes, data!("templates/like_llama3.jinja"), Task::Generate),
        (pieces, data!("templates/like_mistral_tools.jinja"), Task::Generate),
        (bytes, data!("templates/gpt_oss.jinja"), Task::Generate),
        (bytes, data!("templates/gemma4.jinja"), Task::Generate),
        (bytes, data!("templates/qwen3_coder.jinja"), Task::Generate),
        (bytes, data!("templates/granite3_3.jinja"), Task::Generate),
        (bytes, "", Task::Embed(embedding)),
        (pieces, "", Task::Score { lowercase: true }),
    ];
    families.map(|(tokenizer, template, task)| {
        use CallFormat::*;
        let calls = vec![Tagged, Mistral, Llama, Granite, Parameters, Gemma, Harmony];
        let marks = [("<|channel|>", ThinkFormat::Harmony), ("<|channel>", ThinkFormat::Gemma), ("<response>", ThinkFormat::Granite)];
        let thinking = marks.iter().find(|(mark, _)| template.contains(mark)).map_or(ThinkFormat::Tags, |it| it.1);
        let text = ModelMetadata {
            conventions: Conventions { calls, thinking, ..Conventions::default() },
            tokenizer_json: tokenizer.into(),
            tokenizer_config_json: br#"{"bos_token": "<s>", "eos_token": "</s>"}"#.into(),
            chat_template: Some(template.into()),
            stop_tokens: Vec::new(),
            context_tokens: 4096,
            vocab_size: 501,
            task,
            ..ModelMetadata::default()
        };
        Arc::new(Model::load("m", &text).unwrap())
    })
});

// One byte picks the model and the route. The body follows, then 0xff, then the engine's tokens.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&pick, bytes)) = bytes.split_first() else { return };
    let (body, tokens) = bytes.split_at(bytes.iter().take_while(|&&byte| byte != 0xff).count());
    let family = usize::from(pick % 8);
    let (route, model) = match pick / 8 % 9 {
        0 => (Route::Chat, family),
        1 => (Route::Completions, family),
        2 => (Route::Responses, family),
        3 => (Route::Messages, family),
        4 => (Route::CountTokens, family),
        5 => (Route::Tokenize, family),
        6 => (Route::Detokenize, family),
        7 => (Route::Embeddings, 8),
        _ => (Route::Rerank, 9),
    };
    let context = Context { id: [0; 16], created: 0, seed: 0 };
    let mut exchange = match Exchange::begin(&MODELS[model], route, body, context) {
        Ok(exchange) => exchange,
        Err(error) => return assert!(error.status() < 500),
    };
    if model != family {
        return assert!(exchange.take_jobs().iter().all(|job| job.prompt.len() <= 4096));
    }
    let _ = exchange.first_masks();
    let _ = exchange.on_event(0, Event::Started { cached_tokens: 0 });
    for pair in tokens.rchunks_exact(2).rev() {
        let token = u32::from(pair[0]) | u32::from(pair[1] & 1) << 8;
        let scored = Scored { token, logprob: Some(-1.0), alternatives: Vec::new() };
        let event = if pair[1] < 0xf0 { Event::Token(scored) } else { Event::PromptToken(scored) };
        let _ = exchange.on_event(0, event);
    }
    let _ = exchange.on_event(0, Event::Finished(Finish::Length));
    assert!(exchange.last_events().iter().all(|event| event.data.starts_with('{')));
    assert!(exchange.into_body().starts_with(b"{"));
});
