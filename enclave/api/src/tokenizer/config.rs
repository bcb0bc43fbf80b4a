//! What transformers takes from `tokenizer_config.json`, over `tokenizer.json`.

use serde_json::Value;
use tokenizers::{AddedToken, NormalizerWrapper};

use super::file::File;

/// A token is written as its text, or as an object with its settings.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// The special tokens that have a name, such as `eos_token`.
pub fn named_tokens(config: &Value) -> impl Iterator<Item = (&str, &str)> {
    let tables = [config, &config["extra_special_tokens"]].into_iter().filter_map(Value::as_object);
    let named = tables.flatten().filter(|(name, _)| name.ends_with("_token"));
    named.filter_map(|(name, token)| Some((&**name, content(token)?)))
}

pub fn apply(config: &Value, file: &mut File) {
    let mut numbered: Vec<_> =
        config["added_tokens_decoder"].as_object().into_iter().flatten().collect();
    numbered.sort_by_key(|(id, _)| id.parse::<u32>().ok());
    let numbered = numbered.into_iter().filter_map(|(_, token)| {
        let (flag, special) = (|name| token[name] == true, token["special"] == true);
        let added = AddedToken::from(content(token)?, special).single_word(flag("single_word"));
        let normalized = token["normalized"].as_bool().unwrap_or(!special);
        Some(added.lstrip(flag("lstrip")).rstrip(flag("rstrip")).normalized(normalized))
    });
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|key| config[key].as_array());
    let special = named_tokens(config).map(|(_, text)| text);
    let special = special.chain(lists.into_iter().flatten().flatten().filter_map(content));
    let mut known: std::collections::HashSet<_> =
        file.added_tokens.iter().map(|it| it.content.clone()).collect();
    let listed = numbered.chain(special.map(|text| AddedToken::from(text, true)));
    file.added_tokens
        .extend(listed.filter(|it| !it.content.is_empty() && known.insert(it.content.clone())));

    // This class builds its normalizer from the config.
    let is_bert = config["tokenizer_class"].as_str().is_none_or(|class| class.starts_with("Bert"));
    if let Some(NormalizerWrapper::BertNormalizer(bert)) =
        file.normalizer.as_mut().filter(|_| is_bert)
    {
        bert.lowercase = config["do_lower_case"].as_bool().unwrap_or(bert.lowercase);
        bert.strip_accents = config["strip_accents"].as_bool().or(bert.strip_accents);
        bert.handle_chinese_chars =
            config["tokenize_chinese_chars"].as_bool().unwrap_or(bert.handle_chinese_chars);
    }
}
