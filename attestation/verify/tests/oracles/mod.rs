//! Second opinions on CPU evidence, from the `sev` and `dcap-qvl` crates. The simulator and the
//! verifier share their authors, and so could share a misreading of the vendors' formats.
//!
//! A verdict that differs from ours fails the test, unless a [`Difference`] explains it.

mod amd;
mod intel;

use std::time::SystemTime;

use anchorite_text::Hex;
use anchorite_verify::{Appraisal, Files, Policy, check_evidence};

/// A known reason for which only one of two verifiers refuses.
struct Difference {
    /// Our refusal's code, or [`THEIRS`].
    code: &'static str,
    /// Words of the refusal.
    words: &'static str,
    why: &'static str,
}

const THEIRS: &str = "theirs";

/// What an oracle read in evidence that it accepts.
struct Reading {
    measurement: Hex<48>,
    report_data: Hex<64>,
    /// Words that our checklist must have, or must lack.
    checklist: Vec<(String, bool)>,
}

pub struct Opinion {
    verdict: Result<Reading, String>,
    differences: &'static [Difference],
}

/// Judges the CPU's part of `files` twice, and returns why the verdicts differ, if they do.
#[track_caller]
pub fn compare(
    files: &Files,
    simulated_root: Option<Hex<32>>,
    at: SystemTime,
) -> Vec<&'static str> {
    let ours = ours(files, simulated_root, at);
    let explained = theirs(files, simulated_root, at).explain(&ours);
    explained.unwrap_or_else(|difference| panic!("{difference}\n{ours}"))
}

/// Under a policy that asks for nothing, since the oracles know of no policy, claim or GPU.
pub fn ours(files: &Files, simulated_root: Option<Hex<32>>, at: SystemTime) -> Appraisal {
    let mut files = files.clone();
    files.retain(|name, _| name != "connection.json" && !name.starts_with("gpu/"));
    let root = simulated_root.map(|root| format!("simulated_root = '{root}'")).unwrap_or_default();
    let policy = format!("snp.signers = ['vcek', 'vlek']\n{root}");
    check_evidence(&files, Some(&Policy::from_file(policy.as_bytes()).unwrap()), at)
}

pub fn theirs(files: &Files, simulated_root: Option<Hex<32>>, at: SystemTime) -> Opinion {
    let (verdict, differences) = match files.contains_key("quote.bin") {
        true => (intel::verify(files, simulated_root, at), intel::DIFFERENCES),
        false => (amd::verify(files, simulated_root), amd::DIFFERENCES),
    };
    Opinion { verdict: verdict.map_err(|error| format!("{error:#}")), differences }
}

impl Opinion {
    pub fn explain(&self, ours: &Appraisal) -> Result<Vec<&'static str>, String> {
        let why = |code: &str, refusal: String| {
            let mut known = self.differences.iter();
            let known = known.find(|known| known.code == code && refusal.contains(known.words));
            known
                .inspect(|it| println!("KNOWN {} {}", it.code, it.words))
                .map(|known| known.why)
                .ok_or(format!("only one refuses ({code}): {refusal}"))
        };
        let reading = match &self.verdict {
            Ok(reading) => reading,
            Err(refusal) if ours.accepted() => return Ok(vec![why(THEIRS, refusal.clone())?]),
            Err(_) => return Ok(Vec::new()),
        };
        // These follow from what the oracle reads, so the checklist is compared on them.
        let mut refusals = ours.refusals();
        refusals.retain(|it| !["Debug", "Migration", "Vmpl", "TcbStatus"].contains(&it.code()));
        if refusals.is_empty() {
            reading.matches(ours)?;
        }
        refusals.into_iter().map(|refusal| why(refusal.code(), refusal.to_string())).collect()
    }
}

impl Reading {
    fn matches(&self, ours: &Appraisal) -> Result<(), String> {
        let (json, checklist) = (ours.to_json(), ours.to_string());
        let Self { measurement, report_data, .. } = self;
        if json["measurement"] != measurement.to_string()
            || json["report_data"] != report_data.to_string()
        {
            return Err(format!("the oracle reads {measurement} and {report_data}"));
        }
        match self.checklist.iter().find(|(words, wanted)| checklist.contains(words) != *wanted) {
            Some((words, wanted)) => Err(format!("to the oracle, \"{words}\" is {wanted}")),
            None => Ok(()),
        }
    }
}
