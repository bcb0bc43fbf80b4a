//! Reads `quantization_config`: which modules a checkpoint holds quantised, and how.

use std::collections::BTreeMap;

use anchorite_model::{NumberFormat, format::RUN};
use regex::RegexSet;
use serde::Deserialize;
use serde_json::Value;

use crate::{LoadError, config::Config};

/// At least as many rows or columns as any matrix has.
const WHOLE: u32 = 1 << 20;

/// The tensors that stand for one matrix.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scheme {
    /// A scale covers a block of so many rows and columns.
    Fp8 {
        rows: u32,
        columns: u32,
    },
    Awq {
        group: u32,
    },
    /// The 4-bit integers of compressed-tensors.
    Packed {
        group: u32,
        symmetric: bool,
    },
    Mxfp4,
}

impl Scheme {
    pub fn number(self) -> NumberFormat {
        match self {
            Self::Fp8 { columns, .. } => NumberFormat::Fp8 { group: columns },
            Self::Awq { group } | Self::Packed { group, .. } => NumberFormat::Int4 { group },
            Self::Mxfp4 => NumberFormat::Mxfp4,
        }
    }
}

#[derive(Default)]
pub struct Quantisation {
    /// The first whose patterns fit a module's name decides. `None` leaves it unquantised.
    rules: Vec<(RegexSet, Option<Scheme>)>,
}

#[derive(Deserialize)]
struct Settings {
    quantization_config: Option<Method>,
}

#[derive(Deserialize)]
struct Method {
    quant_method: Option<String>,
    modules_to_not_convert: Option<Vec<String>>,
    ignored_layers: Option<Vec<String>>,
    weight_block_size: Option<[u32; 2]>,
    group_size: Option<i64>,
    ignore: Option<Vec<String>>,
    config_groups: Option<BTreeMap<String, Group>>,
    #[serde(flatten)]
    rest: Value,
}

#[derive(Deserialize)]
struct Group {
    targets: Vec<String>,
    weights: Option<Weights>,
    format: Option<String>,
}

#[derive(Deserialize)]
struct Weights {
    num_bits: u32,
    #[serde(rename = "type")]
    kind: String,
    strategy: String,
    symmetric: bool,
    group_size: Option<i64>,
    block_structure: Option<[u32; 2]>,
    #[serde(default)]
    actorder: Value,
}

fn refusal(setting: &str, value: impl std::fmt::Display) -> LoadError {
    LoadError::Unsupported(format!("config.json sets quantization_config's {setting} to {value}"))
}

/// Columns that share a scale. -1 is a whole row.
fn group(setting: &str, size: i64) -> Result<u32, LoadError> {
    let group = if size == -1 { WHOLE } else { size.try_into().unwrap_or(0) };
    let is_valid = (1..=WHOLE).contains(&group) && group.is_multiple_of(RUN as u32);
    is_valid
        .then_some(group)
        .ok_or_else(|| refusal(setting, format!("{size}, which is no multiple of {RUN}")))
}

fn blocks(setting: &str, [rows, columns]: [u32; 2]) -> Result<Scheme, LoadError> {
    Ok(Scheme::Fp8 { rows: rows.max(1), columns: group(setting, columns.into())? })
}

impl Quantisation {
    pub fn read(config: &Config) -> Result<Self, LoadError> {
        let Some(method) = config.settings::<Settings>()?.quantization_config else {
            return Ok(Self::default());
        };
        let rules = match method.quant_method.as_deref() {
            Some("compressed-tensors") => method.compressed_tensors()?,
            Some("mxfp4") => method.all_but_those_listed(r"\.experts\.\w+$", Scheme::Mxfp4),
            name => {
                method.all_but_those_listed("", method.linear_scheme(name.unwrap_or("nothing"))?)
            }
        };
        let compile = |(patterns, scheme)| match RegexSet::new(patterns) {
            Ok(patterns) => Ok((patterns, scheme)),
            Err(_) => {
                Err(refusal("list of modules", "a pattern that is too large, or looks around"))
            }
        };
        Ok(Self { rules: rules.into_iter().map(compile).collect::<Result<_, _>>()? })
    }

    pub fn is_used(&self) -> bool {
        !self.rules.is_empty()
    }

    /// `module` is the name after `model.`.
    pub fn scheme(&self, module: &str) -> Option<Scheme> {
        let names = ["model", "model.language_model", "language_model.model"];
        let names = names.map(|prefix| format!("{prefix}.{module}"));
        self.rules.iter().find(|(patterns, _)| names.iter().any(|it| patterns.is_match(it)))?.1
    }
}

type Rules = Vec<(Vec<String>, Option<Scheme>)>;

impl Method {
    /// Refuses any other value of this setting.
    fn require(&self, setting: &str, allowed: &[Value]) -> Result<(), LoadError> {
        let value = &self.rest[setting];
        (value.is_null() || allowed.contains(value))
            .then_some(())
            .ok_or_else(|| refusal(setting, value))
    }

    fn linear_scheme(&self, name: &str) -> Result<Scheme, LoadError> {
        match name {
            "fp8" => {
                self.require("fmt", &["e4m3".into()])?;
                self.require("scale_fmt", &["float".into()])?;
                self.require("expert_dtype", &["fp8".into()])?;
                self.require("modules_to_convert", &[])?;
                blocks("weight_block_size", self.weight_block_size.unwrap_or([WHOLE; 2]))
            }
            "fbgemm_fp8" => Ok(Scheme::Fp8 { rows: 1, columns: WHOLE }),
            "awq" => {
                self.require("bits", &[4.into()])?;
                self.require("zero_point", &[true.into()])?;
                self.require("version", &["gemm".into(), "GEMM".into()])?;
                self.require("format", &["gemm".into()])?;
                Ok(Scheme::Awq { group: group("group_size", self.group_size.unwrap_or(128))? })
            }
            _ => Err(refusal(
                "quant_method",
                format!("{name}: use fp8, awq, compressed-tensors or mxfp4"),
            )),
        }
    }

    /// A listed name is some whole parts of a module's, where `*` stands for any.
    fn all_but_those_listed(&self, targets: &str, scheme: Scheme) -> Rules {
        let pattern = |name: &String| {
            let parts = regex::escape(name.trim_matches('.')).replace(r"\*", ".*");
            format!(r"(^|\.){parts}(\.|$)")
        };
        let listed = self.modules_to_not_convert.iter().chain(&self.ignored_layers).flatten();
        vec![(listed.map(pattern).collect(), None), (vec![targets.into()], Some(scheme))]
    }

    fn compressed_tensors(&self) -> Result<Rules, LoadError> {
        self.require("transform_config", &[serde_json::json!({})])?;
        let sparsity = &self.rest["sparsity_config"]["format"];
        if !sparsity.is_null() && sparsity != "dense" {
            return Err(refusal("sparsity_config", sparsity));
        }
        let pattern = |name: &String| match name.strip_prefix("re:") {
            Some(pattern) => format!("^(?:{pattern})"),
            None if name == "Linear" => String::new(),
            None => format!("^{}$", regex::escape(name)),
        };
        let mut rules: Rules = Vec::new();
        for group in self.config_groups.iter().flat_map(BTreeMap::values) {
            let format =
                group.format.as_deref().or(self.rest["format"].as_str()).unwrap_or_default();
            let scheme = group.weights.as_ref().map(|it| it.scheme(format)).transpose()?;
            rules.push((group.targets.iter().map(pattern).collect(), scheme));
        }
        // A name goes before a class.
        rules.sort_by_key(|(patterns, _)| patterns.iter().any(String::is_empty));
        rules.insert(0, (self.ignore.iter().flatten().map(pattern).collect(), None));
        Ok(rules)
    }
}

impl Weights {
    fn scheme(&self, format: &str) -> Result<Scheme, LoadError> {
        let Self { num_bits, kind, strategy, symmetric, actorder, .. } = self;
        // The other orders change only how the scales were found.
        if *actorder == true || actorder == "group" || actorder == "dynamic" {
            return Err(refusal("actorder", actorder));
        }
        let group = || group("group_size", self.group_size.unwrap_or(0));
        let is_fp8 = matches!(
            (format, &**kind, num_bits, symmetric),
            ("float-quantized" | "naive-quantized", "float", 8, true)
        );
        let is_int4 = matches!((format, &**kind, num_bits), ("pack-quantized", "int", 4));
        match &**strategy {
            "tensor" if is_fp8 => Ok(Scheme::Fp8 { rows: WHOLE, columns: WHOLE }),
            "channel" if is_fp8 => Ok(Scheme::Fp8 { rows: 1, columns: WHOLE }),
            "group" if is_fp8 => Ok(Scheme::Fp8 { rows: 1, columns: group()? }),
            "block" if is_fp8 => {
                blocks("block_structure", self.block_structure.unwrap_or_default())
            }
            "channel" if is_int4 => Ok(Scheme::Packed { group: WHOLE, symmetric: *symmetric }),
            "group" if is_int4 => Ok(Scheme::Packed { group: group()?, symmetric: *symmetric }),
            "group" if format == "mxfp4-pack-quantized" => Ok(Scheme::Mxfp4),
            _ => Err(refusal(
                "format",
                format!("{format}, with {num_bits}-bit {kind} weights by {strategy}"),
            )),
        }
    }
}
