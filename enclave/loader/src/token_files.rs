//! Folds the two files of older tokenizers into `tokenizer_config.json`, as transformers does.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::{LoadError, files::Files};

const CONFIG: &str = "tokenizer_config.json";
const ADDED: &str = "added_tokens_decoder";

/// Empty if the model has none of the three.
pub fn tokenizer_config(files: &mut Files) -> Result<Vec<u8>, LoadError> {
    let special: Option<Map<String, Value>> = files.json("special_tokens_map.json")?;
    let added: Option<BTreeMap<String, u32>> = files.json("added_tokens.json")?;
    if special.is_none() && added.is_none() {
        return Ok(files.take(CONFIG).unwrap_or_default());
    }
    let mut config: Map<String, Value> = files.json(CONFIG)?.unwrap_or_default();
    if !config.contains_key(ADDED) {
        config.extend(special.into_iter().flatten());
        let entry = |(content, id): (String, u32)| (id.to_string(), json!({"content": content}));
        config.insert(ADDED.into(), added.into_iter().flatten().map(entry).collect());
    }
    Ok(Value::Object(config).to_string().into())
}
