#![no_main]

use anchorite_api::Model;
use anchorite_wire::model::ModelMetadata;

// The input stands for one of the three files that a cell reads.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&pick, bytes)) = bytes.split_first() else { return };
    let mut text = ModelMetadata {
        tokenizer_json: include_bytes!("../../../enclave/api/tests/data/tokenizer_bytes.json").into(),
        tokenizer_config_json: Vec::new(),
        chat_template: None,
        stop_tokens: vec![0],
        context_tokens: 4096,
        vocab_size: 501,
        ..ModelMetadata::default()
    };
    match pick % 3 {
        0 => text.tokenizer_json = bytes.into(),
        1 => text.tokenizer_config_json = bytes.into(),
        _ => text.chat_template = Some(String::from_utf8_lossy(bytes).into()),
    }
    if let Err(error) = Model::load("m", &text) {
        assert!(!error.to_string().is_empty());
    }
});
