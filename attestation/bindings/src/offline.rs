//! `anchorite evidence check` and `anchorite receipt check`. Each returns what `--json` prints.

use std::{path::PathBuf, time::SystemTime};

use anchorite_tenant::{evidence, receipt};
use anyhow::anyhow;
use serde::Deserialize;

use crate::{Failure, parse};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: PathBuf,
    policy: Option<PathBuf>,
    at: Option<String>,
    request: Option<PathBuf>,
    reply: Option<PathBuf>,
    evidence: Option<PathBuf>,
}

fn time(at: Option<String>) -> anyhow::Result<Option<SystemTime>> {
    at.as_deref().map(evidence::rfc3339).transpose().map_err(|cause| anyhow!("`at`: {cause}"))
}

pub fn check_evidence(arguments: &str) -> Result<String, Failure> {
    let Arguments { path: folder, policy, at, .. } = parse(arguments)?;
    Ok(evidence::Check { folder, at: time(at)?, policy, json: true }
        .appraise()?
        .to_json()
        .to_string())
}

pub fn check_receipt(arguments: &str) -> Result<String, Failure> {
    let Arguments { path, policy, at, request, reply, evidence } = parse(arguments)?;
    let check = receipt::Check {
        paths: vec![path],
        policy,
        at: time(at)?,
        request,
        reply,
        evidence,
        json: true,
    };
    Ok(check.to_json()?.to_string())
}
