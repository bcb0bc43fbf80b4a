//! `usage check` verifies the signed totals that a tenant is billed by.

pub mod check;
mod users;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_files::{note, one_line};
use anchorite_protocol::{TenantId, usage::Totals};
use anchorite_verify::{MAX_ATTESTATION_BYTES, Policy};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::check::{Audit, Bill, Findings, Rules};
use crate::{
    Passed,
    connect::{SIMULATED_WARNING, load_policy},
    evidence::date_or_time,
    keys::unix_seconds,
    say, table,
};

const MAX_LINE_BYTES: usize = MAX_ATTESTATION_BYTES + 1024;
/// A file with more is no usage log, and may have no end.
const MAX_UNREADABLE_LINES: u64 = 100;

#[derive(clap::Subcommand)]
pub enum UsageCommand {
    /// Verify usage logs, offline, and add them up for each tenant
    #[command(
        after_help = "Example:\n  anchorite usage check usage.jsonl --policy policy.toml --from 2026-01-01"
    )]
    Check(Check),
    /// Show what each of the tenant's users has used since the appliance started
    #[command(
        after_help = "Example:\n  anchorite usage users llm.example.com --key gateway.key --policy policy.toml --csv"
    )]
    Users(users::Users),
}

#[derive(clap::Args)]
pub struct Check {
    /// The logs of any number of replicas, in any order
    #[arg(value_name = "FILE", required = true)]
    logs: Vec<PathBuf>,
    /// What the appliance must have been. Repeat it for boots that differ, as after an upgrade. The
    /// default policy trusts no measurement
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Accept any isolation level, wipe delay and traffic shaping, which do not bear on the totals
    #[arg(long)]
    any_terms: bool,
    /// Judge the attestations as of this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = date_or_time)]
    at: Option<SystemTime>,
    /// Judge each attestation as of when the host says that it logged it, since collateral expires
    #[arg(long, conflicts_with = "at")]
    as_logged: bool,
    /// Count only what was signed from this time on. A plain date is its start in UTC
    #[arg(long, value_name = "TIME", value_parser = date_or_time)]
    from: Option<SystemTime>,
    /// Count only what was signed before this time
    #[arg(long, value_name = "TIME", value_parser = date_or_time)]
    until: Option<SystemTime>,
    /// Refuse a boot that has no last statement
    #[arg(long)]
    closed: bool,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// Print the totals as CSV, with a row for each tenant and model
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Check {
    pub fn run(self) -> Result<Passed> {
        let Findings { bills, withheld, reasons, left_out, simulated } =
            self.judge().unwrap_or_else(|error| Findings {
                reasons: vec![one_line(&error)],
                ..Findings::default()
            });
        let accepted = reasons.is_empty();
        if self.json {
            let verdict = json!({
                "accepted": accepted, "reasons": reasons, "simulated": simulated, "tenants": bills,
                "withheld": withheld, "left_out": left_out,
            });
            say!("{verdict}");
            return Ok(accepted);
        }
        if accepted || !bills.is_empty() {
            if simulated {
                note!("{SIMULATED_WARNING}");
            }
            if self.csv { print_csv(&bills) } else { print_table(&bills) }?;
        }
        if left_out > 0 {
            note!("warning: meters left out, as refused but outside the period: {left_out}");
        }
        reasons.iter().for_each(|reason| note!("refused: {reason}"));
        withheld.iter().for_each(|tenant| note!("no totals for tenant {tenant}"));
        Ok(accepted)
    }

    fn judge(&self) -> Result<Findings> {
        let mut policies = Vec::new();
        for path in &self.policy {
            policies.extend(load_policy(Some(path))?);
        }
        if policies.is_empty() {
            policies.push(Policy::default());
        }
        let at = (!self.as_logged).then(|| self.at.unwrap_or_else(SystemTime::now));
        let mut audit = Audit::with(Rules { policies: &policies, at, any_terms: self.any_terms });
        self.logs.iter().try_for_each(|path| read_log(path, &mut audit))?;
        let period = self.from.map_or(0, unix_seconds)..self.until.map_or(u64::MAX, unix_seconds);
        Ok(audit.finish(period, self.closed))
    }
}

fn print_table(bills: &BTreeMap<TenantId, Bill>) -> Result<()> {
    let row = |name: String, totals: &Totals, boots: String| {
        [name].into_iter().chain(table::counts(totals)).chain([boots]).collect()
    };
    let rows = bills.iter().flat_map(|(tenant, Bill { totals, boots, open_boots, models })| {
        // One model's line would only repeat its tenant's.
        let parts = models.iter().filter(|_| models.len() > 1);
        let parts = parts.map(|it| {
            row(format!("  {}", it.model.name.escape_debug()), &it.totals, String::new())
        });
        [row(tenant.to_string(), totals, format!("{boots} ({open_boots} open)"))]
            .into_iter()
            .chain(parts)
    });
    say!(
        "{}",
        table::text(&[&["TENANT"], &table::COUNTS[..], &["BOOTS"]].concat(), rows).trim_end()
    );
    Ok(())
}

fn print_csv(bills: &BTreeMap<TenantId, Bill>) -> Result<()> {
    let rows = bills.iter().flat_map(|(tenant, bill)| {
        bill.models.iter().map(move |it| {
            ([tenant.to_string(), it.model.name.clone(), it.model.digest.to_string()], it.totals)
        })
    });
    say!("{}", table::csv(["tenant", "model", "model_digest"], rows)?.trim_end());
    Ok(())
}

fn read_log(path: &Path, audit: &mut Audit) -> Result<()> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut log = BufReader::new(File::open(path).with_context(cannot_read)?);
    let mut unreadable = 0;
    for number in 1u64.. {
        let (mut line, place) = (Vec::new(), format!("{}: line {number}", path.display()));
        let mut bounded = log.by_ref().take(MAX_LINE_BYTES as u64);
        let length = bounded.read_until(b'\n', &mut line).with_context(cannot_read)?;
        ensure!(length < MAX_LINE_BYTES, "{place} is too long");
        if length == 0 {
            break;
        }
        let line = anchorite_text::without_bom(&line).trim_ascii();
        if !line.is_empty()
            && let Err(error) = audit.read(line, &place)
        {
            // A power cut leaves half a line. If that lost anything, the sequence shows it.
            if error.downcast_ref().is_some_and(serde_json::Error::is_eof) {
                note!("warning: {place} is cut short, and is left out");
                continue;
            }
            let reason = format!("{place}: {}", one_line(&error));
            unreadable += u64::from(error.is::<serde_json::Error>());
            ensure!(unreadable <= MAX_UNREADABLE_LINES, "{reason}; nor are many lines before it");
            audit.findings.refuse(reason);
        }
    }
    Ok(())
}
