//! Checks a receipt for an auditor.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_client::receipt::{self, Flaw, MAX_REPLY_BYTES, Record, Texts, Transcript, Verdict};
use anchorite_files as files;
use anchorite_protocol::MAX_BODY_BYTES;
use anchorite_verify::Files;
use anyhow::{Context, Result, ensure};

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
    /// Check a receipt and its evidence, offline
    #[command(
        after_help = "Example:\n  anchorite receipt check receipts/chatcmpl-ID.json --policy policy.toml \\\n    \
                      --request receipts/chatcmpl-ID.request --reply receipts/chatcmpl-ID.reply"
    )]
    Check(Check),
}

#[derive(clap::Args)]
pub struct Check {
    /// A file from `proxy --receipts`; or, with --evidence, a saved reply that carries a receipt
    file: PathBuf,
    /// What to trust. The default policy trusts no measurement
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Judge the evidence as of this time, such as 2026-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "RFC3339", value_parser = rfc3339)]
    at: Option<SystemTime>,
    /// Also check that this is the request's body
    #[arg(long, value_name = "FILE")]
    request: Option<PathBuf>,
    /// Also check that this is the reply
    #[arg(long, value_name = "FILE")]
    reply: Option<PathBuf>,
    /// A folder from `verify --save-evidence`, of the boot that gave the saved reply
    #[arg(long, value_name = "DIR", conflicts_with = "reply")]
    evidence: Option<PathBuf>,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

impl ReceiptCommand {
    pub fn run(self) -> Result<Passed> {
        let Self::Check(check) = self;
        show(check.judge(), check.json, Verdict::to_json, Verdict::accepted)
    }
}

impl Check {
    fn judge(&self) -> Result<Verdict> {
        let policy = load_policy(self.policy.as_deref())?.unwrap_or_default();
        let at = self.at.unwrap_or_else(SystemTime::now);
        let request = self
            .request
            .as_deref()
            .map(|path| files::read_at_most(path, MAX_BODY_BYTES))
            .transpose()?;
        let reply = self.reply.as_deref().map(read_reply).transpose()?;
        let texts = Texts { request: request.as_deref(), reply: reply.as_ref() };
        let name = || self.file.display().to_string();

        let Some(folder) = &self.evidence else {
            let bytes = files::read_at_most(&self.file, MAX_FILE_BYTES)?;
            let is_reply =
                || Transcript::of(&bytes).is_ok_and(|reply| reply.receipt_any().is_some());
            let record = Record::from_json_any(&bytes);
            ensure!(record.is_ok() || !is_reply(), "{} is a reply, and needs --evidence", name());
            return Ok(record.with_context(name)?.check(texts, &policy, at));
        };
        let (reply, mut evidence) = (read_reply(&self.file)?, Files::new());
        let receipt = reply.receipt_any().unwrap_or(Err(Flaw::Missing)).with_context(name)?;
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

fn read_reply(path: &Path) -> Result<Transcript> {
    Transcript::of(&files::read_at_most(path, MAX_FILE_BYTES)?)
        .with_context(|| path.display().to_string())
}
