//! Checks all that proxies have kept in folders, and finds the numbers that are missing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_client::{
    Policy,
    receipt::{Texts, Verdict},
};
use anchorite_files::one_line;
use anchorite_protocol::{Hex, usage::Totals};
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::{check_kept, read_reply, read_request};
use crate::{connect::SIMULATED_WARNING, gaps::gaps, table};

const MAX_SHOWN: usize = 100;

#[derive(Default, Serialize)]
pub struct Report {
    /// Those that hold.
    receipts: u64,
    /// Of those, how many have no user and no number.
    unnumbered: u64,
    texts_checked: u64,
    /// The ids of the streams that have only a start.
    cut_short: Vec<String>,
    gaps: Vec<Gap>,
    users: BTreeMap<String, Totals>,
    simulated: bool,
    reasons: Vec<String>,
    #[serde(skip)]
    numbers: BTreeMap<Hex<16>, BTreeSet<u64>>,
    /// A reply counts once, however many copies of it there are.
    #[serde(skip)]
    seen: BTreeSet<Hex<16>>,
}

#[derive(Serialize)]
struct Gap {
    series: Hex<16>,
    first: u64,
    last: u64,
}

pub fn check(paths: &[PathBuf], policy: &Policy, at: SystemTime) -> Result<Report> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        for entry in
            fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?
        {
            let file = entry?.path();
            // macOS leaves `._NAME` beside each file that it copies.
            let is_hidden =
                file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
            if !is_hidden && file.extension().is_some_and(|kind| kind == "json" || kind == "start")
            {
                files.push(file);
            }
        }
    }
    ensure!(!files.is_empty(), "there is no receipt in {}", paths[0].display());
    // A start counts only where there is no receipt.
    files.sort_by_cached_key(|file| (super::is_start(file), file.clone()));
    let mut report = Report::default();
    for file in files {
        match judge(&file, policy, at) {
            Ok((verdict, has_texts)) => report.add(&file, &verdict, has_texts),
            Err(error) => report.reasons.push(one_line(&error)),
        }
    }
    for (&series, numbers) in &report.numbers {
        for (first, last) in gaps(numbers.iter().copied()) {
            let missing = match first == last {
                true => format!("receipt {first} is missing"),
                false => format!("receipts {first} to {last} are missing"),
            };
            report.reasons.push(format!("series {series}: {missing}"));
            report.gaps.push(Gap { series, first, last });
        }
    }
    Ok(report)
}

/// With the texts that lie beside the file. Also returns whether both did.
fn judge(file: &Path, policy: &Policy, at: SystemTime) -> Result<(Verdict, bool)> {
    let beside = |kind| Some(file.with_extension(kind)).filter(|path| path.exists());
    let request = beside("request").as_deref().map(read_request).transpose()?;
    let reply = beside("reply")
        .filter(|_| !super::is_start(file))
        .as_deref()
        .map(read_reply)
        .transpose()?;
    let texts = Texts { request: request.as_deref(), reply: reply.as_ref() };
    Ok((check_kept(file, texts, policy, at)?, request.is_some() && reply.is_some()))
}

impl Report {
    fn add(&mut self, file: &Path, verdict: &Verdict, has_texts: bool) {
        let refusal = verdict.appraisal().refusals().first().map(ToString::to_string);
        if let Some(reason) = refusal.or(verdict.flaws().first().map(ToString::to_string)) {
            return self.reasons.push(format!("{}: {reason}", file.display()));
        }
        self.simulated |= verdict.appraisal().simulated();
        // A copy without its start may have come first.
        if let Some(start) = verdict.start() {
            self.numbers.entry(start.series).or_default().insert(start.number);
        }
        if !self.seen.insert(verdict.id()) {
            return;
        }
        match (verdict.start(), verdict.usage()) {
            (Some(start), Some(usage)) => {
                self.users.entry(start.user.clone()).or_default().add(usage)
            }
            (Some(start), None) => return self.cut_short.push(start.route.reply_id(start.id)),
            (None, _) => self.unnumbered += 1,
        }
        self.receipts += 1;
        self.texts_checked += u64::from(has_texts);
    }

    pub fn accepted(&self) -> bool {
        self.reasons.is_empty()
    }

    pub fn to_json(&self) -> Value {
        let mut json = json!(self);
        json["accepted"] = self.accepted().into();
        json
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.simulated {
            writeln!(f, "{SIMULATED_WARNING}")?;
        }
        if !self.users.is_empty() {
            let rows = self.users.iter().map(|(user, totals)| {
                [user.escape_debug().to_string()].into_iter().chain(table::counts(totals)).collect()
            });
            writeln!(f, "{}", table::text(&[&["USER"], &table::COUNTS[..]].concat(), rows))?;
        }
        writeln!(
            f,
            "  ok         receipts: {} ({} with their texts)",
            self.receipts, self.texts_checked
        )?;
        if self.gaps.is_empty() && !self.numbers.is_empty() {
            writeln!(f, "  ok         no gap in {} series", self.numbers.len())?;
        }
        if self.unnumbered > 0 {
            writeln!(f, "  unchecked  receipts without a user or a number: {}", self.unnumbered)?;
        }
        for (mark, lines) in [("cut short", &self.cut_short), ("FAILED   ", &self.reasons)] {
            lines.iter().take(MAX_SHOWN).try_for_each(|line| writeln!(f, "  {mark}  {line}"))?;
            if lines.len() > MAX_SHOWN {
                writeln!(f, "  {mark}  and {} more, which --json lists", lines.len() - MAX_SHOWN)?;
            }
        }
        write!(f, "Verdict: {}", if self.accepted() { "accepted" } else { "refused" })
    }
}
