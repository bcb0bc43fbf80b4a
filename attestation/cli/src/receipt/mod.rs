//! Checks receipts for an auditor.

mod folder;

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_client::{
    Policy,
    receipt::{self, Flaw, MAX_REPLY_BYTES, Record, StartRecord, Texts, Transcript, Verdict},
};
use anchorite_files as files;
use anchorite_protocol::MAX_BODY_BYTES;
use anchorite_verify::Files;
use anyhow::{Context, Result, ensure};

use self::folder::Report;
use crate::{
    Passed,
    connect::load_policy,
    evidence::{read_folder, rfc3339, show},
};

/// A saved stream is mostly padding.
const MAX_FILE_BYTES: usize = 2 * MAX_REPLY_BYTES;

#[derive(clap::Subcommand)]
#[command(
    about = "Show what answered a request",
    after_help = "Example:\n  anchorite receipt check receipts/chatcmpl-ID.json --policy policy.toml"
)]
pub enum ReceiptCommand {
    /// Check a receipt and its evidence offline, or a folder of them and that none is missing
    #[command(
        after_help = "Example:\n  anchorite receipt check receipts/chatcmpl-ID.json --policy policy.toml \\\n    \
                      --request receipts/chatcmpl-ID.request --reply receipts/chatcmpl-ID.reply"
    )]
    Check(Check),
}

#[derive(clap::Args)]
pub struct Check {
    /// Files or folders from `proxy --receipts`; or, with --evidence, a saved reply that carries a receipt
    #[arg(value_name = "FILE", required = true)]
    pub paths: Vec<PathBuf>,
    /// What to trust. The default policy trusts no measurement
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Judge the evidence as of this time, such as 2026-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "RFC3339", value_parser = rfc3339)]
    pub at: Option<SystemTime>,
    /// Also check that this is the request's body
    #[arg(long, value_name = "FILE")]
    pub request: Option<PathBuf>,
    /// Also check that this is the reply
    #[arg(long, value_name = "FILE")]
    pub reply: Option<PathBuf>,
    /// A folder from `verify --save-evidence`, of the boot that gave the saved reply
    #[arg(long, value_name = "DIR", conflicts_with = "reply")]
    pub evidence: Option<PathBuf>,
    /// Print the verdict as JSON
    #[arg(long)]
    pub json: bool,
}

impl ReceiptCommand {
    pub fn run(self) -> Result<Passed> {
        let Self::Check(check) = self;
        match check.only_file() {
            Some(file) => show(check.judge(file), check.json, Verdict::to_json, Verdict::accepted),
            None => show(check.judge_all(), check.json, Report::to_json, Report::accepted),
        }
    }
}

impl Check {
    pub fn to_json(&self) -> Result<serde_json::Value> {
        Ok(match self.only_file() {
            Some(file) => self.judge(file)?.to_json(),
            None => self.judge_all()?.to_json(),
        })
    }

    fn only_file(&self) -> Option<&Path> {
        match &self.paths[..] {
            [file] if !file.is_dir() => Some(file),
            _ => None,
        }
    }

    fn policy_and_time(&self) -> Result<(Policy, SystemTime)> {
        Ok((
            load_policy(self.policy.as_deref())?.unwrap_or_default(),
            self.at.unwrap_or_else(SystemTime::now),
        ))
    }

    fn judge_all(&self) -> Result<Report> {
        ensure!(
            self.request.is_none() && self.reply.is_none() && self.evidence.is_none(),
            "--request, --reply and --evidence go with one file; the texts in a folder are checked unasked"
        );
        let (policy, at) = self.policy_and_time()?;
        folder::check(&self.paths, &policy, at)
    }

    fn judge(&self, file: &Path) -> Result<Verdict> {
        let (policy, at) = self.policy_and_time()?;
        let request = self.request.as_deref().map(read_request).transpose()?;
        let reply = self.reply.as_deref().map(read_reply).transpose()?;
        let texts = Texts { request: request.as_deref(), reply: reply.as_ref() };
        let Some(folder) = &self.evidence else { return check_kept(file, texts, &policy, at) };
        let (reply, mut evidence) = (read_reply(file)?, Files::new());
        let receipt = reply.receipt_any().unwrap_or(Err(Flaw::Missing));
        let receipt = receipt.with_context(|| file.display().to_string())?;
        read_folder(folder, "", &mut evidence)?;
        Ok(receipt::check_any(
            &receipt,
            &evidence,
            Texts { reply: Some(&reply), ..texts },
            &policy,
            at,
        ))
    }
}

fn is_start(file: &Path) -> bool {
    file.extension().is_some_and(|kind| kind == "start")
}

/// Checks a file that a proxy wrote.
fn check_kept(file: &Path, texts: Texts, policy: &Policy, at: SystemTime) -> Result<Verdict> {
    let (bytes, name) = (files::read_at_most(file, MAX_FILE_BYTES)?, file.display().to_string());
    if is_start(file) {
        ensure!(
            texts.reply.is_none(),
            "{name} is of a stream that was cut short, whose reply is not signed"
        );
        return Ok(StartRecord::from_json(&bytes).context(name)?.check(texts.request, policy, at));
    }
    let is_reply = || Transcript::of(&bytes).is_ok_and(|reply| reply.receipt_any().is_some());
    let record = Record::from_json_any(&bytes);
    ensure!(record.is_ok() || !is_reply(), "{name} is a reply, and needs --evidence");
    Ok(record.context(name)?.check(texts, policy, at))
}

fn read_request(path: &Path) -> Result<Vec<u8>> {
    files::read_at_most(path, MAX_BODY_BYTES)
}

fn read_reply(path: &Path) -> Result<Transcript> {
    Transcript::of(&files::read_at_most(path, MAX_FILE_BYTES)?)
        .with_context(|| path.display().to_string())
}
