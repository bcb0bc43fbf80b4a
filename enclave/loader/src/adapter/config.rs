//! PEFT's `adapter_config.json`. A setting that would change the answers is honoured or refused.

use anchorite_model::adapter::MAX_RANK;
use regex::bytes::RegexBuilder;
use serde_json::{Map, Value};

use super::error::{AdapterError, quoted};

/// One for each projection of the deepest model.
const MAX_PATTERNS: usize = 4096;
const MAX_PATTERN_BYTES: usize = 512;
const MAX_ALPHA: f64 = 1e6;

const HONOURED: [&str; 8] = [
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
];
/// These matter only in training, or only beside a setting that is refused.
const IGNORED: [&str; 15] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
];

pub struct Config(Map<String, Value>);

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

fn invalid(key: &str, shape: &str) -> AdapterError {
    AdapterError::Damaged(format!("in adapter_config.json, `{key}` must be {shape}"))
}

impl Config {
    pub fn read(json: &[u8]) -> Result<Self, AdapterError> {
        let settings = serde_json::from_slice(anchorite_text::without_bom(json)).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            AdapterError::Damaged(format!(
                "adapter_config.json is not a JSON object (line {line}, column {column})"
            ))
        });
        let config = Self(settings?);
        if config.get("peft_type") != "LORA" {
            return Err(AdapterError::Unsupported("`peft_type` must be LORA".into()));
        }
        for (key, value) in config.0.iter().filter(|(_, value)| !is_off(value)) {
            let complaint = match (&**key, value.as_str()) {
                ("peft_type", _) | ("bias", Some("none")) | ("task_type", Some("CAUSAL_LM")) => continue,
                ("init_lora_weights", None | Some("gaussian" | "eva" | "orthogonal")) => continue,
                (key, _) if HONOURED.contains(&key) || IGNORED.contains(&key) => continue,
                ("init_lora_weights", _) => "`init_lora_weights` names a method that may change the base \
                    model's weights; save the adapter with `path_initial_model_for_weight_conversion`".into(),
                ("bias", _) => "`bias` must be none".into(),
                ("task_type", _) => "`task_type` must be CAUSAL_LM".into(),
                (key, _) => format!("adapter_config.json sets {}", quoted(key)),
            };
            return Err(AdapterError::Unsupported(complaint));
        }
        Ok(config)
    }

    fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// Whether PEFT adapts this module, if a plain list of names decides that.
    pub fn targets(&self, module: &str) -> Option<bool> {
        let is_plain =
            is_off(self.get("exclude_modules")) && is_off(self.get("layers_to_transform"));
        let names = self
            .get("target_modules")
            .as_array()
            .filter(|it| is_plain && it.len() <= MAX_PATTERNS)?;
        let mut starts = names.iter().filter_map(|name| module.strip_suffix(name.as_str()?));
        Some(starts.any(|start| start.is_empty() || start.ends_with('.')))
    }

    /// The rank and the scale of each of these modules.
    pub fn ranks_and_scales(&self, modules: &[&str]) -> Result<Vec<(usize, f32)>, AdapterError> {
        let is_stabilised = match self.get("use_rslora") {
            Value::Null => false,
            value => value.as_bool().ok_or_else(|| invalid("use_rslora", "true or false"))?,
        };
        let ranks = self.each("r", "rank_pattern", modules)?;
        let alphas = self.each("lora_alpha", "alpha_pattern", modules)?;
        let both = |((rank_key, rank), (alpha_key, alpha)): ((&str, f64), (&str, f64))| {
            if rank < 1.0 || rank.fract() != 0.0 {
                return Err(invalid(rank_key, "a whole number from 1"));
            } else if rank > MAX_RANK as f64 {
                let cause =
                    format!("`{rank_key}` gives a rank of {rank:.0}, and the limit is {MAX_RANK}");
                return Err(AdapterError::TooLarge(cause));
            } else if alpha.abs() > MAX_ALPHA {
                return Err(invalid(alpha_key, "at most a million"));
            }
            Ok((rank as usize, (alpha / if is_stabilised { rank.sqrt() } else { rank }) as f32))
        };
        ranks.into_iter().zip(alphas).map(both).collect()
    }

    /// For each module, the number of the first pattern that matches the end of its name, or else the
    /// default. With it comes the key that gave it.
    fn each<'k>(
        &self,
        default: &'k str,
        key: &'k str,
        modules: &[&str],
    ) -> Result<Vec<(&'k str, f64)>, AdapterError> {
        let (mut found, patterns) = (vec![None; modules.len()], self.get(key));
        let shape =
            "a table of numbers, by at most 4,096 short regular expressions without look-around";
        if !is_off(patterns) && patterns.as_object().is_none_or(|it| it.len() > MAX_PATTERNS) {
            return Err(invalid(key, shape));
        }
        for (pattern, number) in patterns.as_object().into_iter().flatten() {
            let mut regex = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = (pattern.len() <= MAX_PATTERN_BYTES)
                .then(|| regex.unicode(false).size_limit(32 << 10).build().ok());
            let (regex, number) =
                regex.flatten().zip(number.as_f64()).ok_or_else(|| invalid(key, shape))?;
            for (found, module) in
                found.iter_mut().zip(modules).filter(|(found, _)| found.is_none())
            {
                *found = regex.is_match(module.as_bytes()).then_some((key, number));
            }
        }
        // PEFT's default for both is 8.
        let number = self.0.get(default).map_or(Some(8.0), Value::as_f64);
        let default = (default, number.ok_or_else(|| invalid(default, "a number"))?);
        Ok(found.into_iter().map(|found| found.unwrap_or(default)).collect())
    }
}
