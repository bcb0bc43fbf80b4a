//! The report. It is written again after every result, so a run that is cut short leaves one too.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anchorite_files::{self as files, Readers};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::time::{self, Instant};

use crate::card::Card;

const VERSION: u32 = 1;

/// Details are added to what the check has [noted](Report::note).
pub enum Finding {
    Passed(Value),
    /// There is no right answer.
    Measured(Value),
    Skipped(&'static str),
}

pub struct Report {
    path: PathBuf,
    json: RefCell<Value>,
    running: Cell<&'static str>,
    deadline: Instant,
}

/// What such a check finds is worth nothing on the emulator, and so is left out there.
fn is_timed(check: &str) -> bool {
    check.starts_with("speed_") || ["switch_cost", "confidential_overhead"].contains(&check)
}

impl Report {
    pub fn begin(path: PathBuf, seconds: u64) -> Result<Self> {
        let json = json!({
            "version": VERSION, "complete": false, "passed": false,
            "release": env!("CARGO_PKG_VERSION"), "optimised": !cfg!(debug_assertions), "checks": {},
        });
        let deadline = Instant::now() + Duration::from_secs(seconds.min(86_400));
        let report = Self { path, json: json.into(), running: Cell::new(""), deadline };
        report.save().map(|()| report)
    }

    pub fn read(path: &Path) -> Result<Value> {
        let read = || anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(path)?)?);
        let json = read().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(json["version"] == VERSION, "{} is no report of version {VERSION}", path.display());
        Ok(json)
    }

    pub fn describe(&self, key: &str, value: Value) -> Result<()> {
        self.json.borrow_mut()[key] = value;
        self.save()
    }

    pub fn describe_card(&self, card: &Card) -> Result<()> {
        let ran_on =
            if card.emulated { "THE EMULATOR: this says nothing about any GPU" } else { "a GPU" };
        println!("Running on {ran_on}.");
        self.describe("emulated", card.emulated.into())?;
        self.describe("ran_on", ran_on.into())?;
        self.describe("card", card.description.clone())
    }

    /// Where a file goes that belongs with the report.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name(name)
    }

    pub fn details(&self, check: &str) -> Value {
        self.json.borrow()["checks"][check]["details"].clone()
    }

    /// Saves one result of the running check, which then outlasts its failure or timeout.
    pub fn note(&self, key: &str, value: Value) -> Result<()> {
        self.json.borrow_mut()["checks"][self.running.get()]["details"][key] = value;
        self.save()
    }

    /// Only a report that cannot be written is an error.
    pub async fn check(
        &self,
        name: &'static str,
        seconds: u64,
        work: impl Future<Output = Result<Finding>>,
    ) -> Result<()> {
        self.running.set(name);
        self.json.borrow_mut()["checks"][name] = json!({"outcome": "running", "details": {}});
        let started = Instant::now();
        let limit = self.deadline.min(started + Duration::from_secs(seconds));
        let finding = if started < limit { time::timeout_at(limit, work).await.ok() } else { None };
        let rehearsed = is_timed(name) && self.json.borrow()["emulated"] == true;
        let (outcome, details, why) = match finding {
            Some(Ok(Finding::Passed(details))) => ("passed", details, None),
            Some(Ok(Finding::Measured(details))) if rehearsed => ("rehearsed", details, None),
            Some(Ok(Finding::Measured(details))) => ("measured", details, None),
            Some(Ok(Finding::Skipped(why))) => ("skipped", Value::Null, Some(why.into())),
            Some(Err(error)) => ("failed", Value::Null, Some(format!("{error:#}"))),
            None => ("out of time", Value::Null, None),
        };
        println!("{outcome:<12}{name}");
        why.iter().filter(|_| outcome == "failed").for_each(|why| println!("{why}"));
        for (key, value) in details.as_object().into_iter().flatten() {
            self.note(key, value.clone())?;
        }
        let (details, seconds) = (self.details(name), started.elapsed().as_secs());
        self.json.borrow_mut()["checks"][name] =
            json!({"outcome": outcome, "why": why, "seconds": seconds, "details": details});
        self.save()
    }

    /// Whether nothing failed.
    pub fn finish(&self) -> Result<bool> {
        let is_bad =
            |check: &Value| check["outcome"] == "failed" || check["outcome"] == "out of time";
        let checks = self.json.borrow()["checks"].clone();
        let passed = !checks.as_object().into_iter().flatten().any(|(_, check)| is_bad(check));
        self.describe("complete", json!(Instant::now() < self.deadline))?;
        println!("The report is {}.", self.path.display());
        self.describe("passed", passed.into()).map(|()| passed)
    }

    fn save(&self) -> Result<()> {
        let mut json = self.json.borrow().clone();
        if json["emulated"] == true {
            let checks = json["checks"].as_object_mut().into_iter().flatten();
            for (_, check) in checks.filter(|(name, _)| is_timed(name)) {
                let figures = check["details"].as_object_mut().into_iter().flatten();
                figures.for_each(|(_, figure)| *figure = json!("the emulator's speed is no GPU's"));
            }
        }
        files::replace(&self.path, &format!("{json:#}\n"), Readers::Anyone)
    }
}
