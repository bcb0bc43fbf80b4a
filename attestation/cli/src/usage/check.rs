//! Judges a usage log, offline, and adds it up.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, SystemTime},
};

use anchorite_files::{
    one_line,
    usage_log::{Line, Record},
};
use anchorite_protocol::{
    ClaimsV2, Hex, ModelClaim, PublicKey, TenantId,
    usage::{METER_BINDING, Signed, Statement, Totals, USAGE_VERSION, meter_fingerprint},
};
use anchorite_verify::{Attestation, Expected, Finding, Policy, Refusal};
use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

const MAX_REASONS: usize = 100;

/// One tenant and one meter. Each boot has a meter for each model.
type Account = (TenantId, Hex<32>);

/// What one tenant used, in all the boots that the log covers.
#[derive(Debug, Default, Serialize)]
pub struct Bill {
    #[serde(flatten)]
    pub totals: Totals,
    pub boots: u32,
    /// Boots without a last statement: they still run, or crashed, or the log was cut short.
    pub open_boots: u32,
    pub models: Vec<ModelBill>,
}

#[derive(Debug, Serialize)]
pub struct ModelBill {
    #[serde(flatten)]
    pub model: ModelClaim,
    #[serde(flatten)]
    pub totals: Totals,
}

impl Bill {
    fn add(&mut self, model: &ModelClaim, totals: Totals) {
        self.totals.add(totals);
        match self.models.iter_mut().find(|known| known.model == *model) {
            Some(known) => known.totals.add(totals),
            None => self.models.push(ModelBill { model: model.clone(), totals }),
        }
    }
}

/// What the logs show. They are accepted if there are no `reasons`.
#[derive(Debug, Default)]
pub struct Findings {
    /// Of the tenants whose records are all in order.
    pub bills: BTreeMap<TenantId, Bill>,
    /// The other tenants.
    pub withheld: BTreeSet<TenantId>,
    pub reasons: Vec<String>,
    /// Boots of one tenant that no policy accepts, but that signed nothing in the period.
    pub left_out: usize,
    pub simulated: bool,
}

impl Findings {
    pub fn refuse(&mut self, reason: String) {
        if self.reasons.len() < MAX_REASONS {
            self.reasons.push(reason);
        }
    }

    fn withhold(&mut self, tenant: TenantId, reason: String) {
        self.withheld.insert(tenant);
        self.refuse(reason);
    }
}

/// What a meter's attestation must meet.
pub struct Rules<'a> {
    /// Any one of them.
    pub policies: &'a [Policy],
    /// Without it, each attestation is judged as of when it was logged, since collateral expires.
    pub at: Option<SystemTime>,
    /// Isolation, wipe delay and traffic shaping guard a tenant's secrets, and not its totals.
    pub any_terms: bool,
}

/// Takes the lines of any number of logs, in any order.
pub struct Audit<'a> {
    rules: Rules<'a>,
    /// Each signing key that has been seen, with its claims or the reason why they were refused.
    meters: BTreeMap<Account, Result<ClaimsV2, String>>,
    statements: BTreeMap<Account, BTreeMap<u64, Statement>>,
    pub findings: Findings,
}

impl<'a> Audit<'a> {
    pub fn new(policy: &'a Policy, at: Option<SystemTime>) -> Self {
        Self::with(Rules { policies: std::slice::from_ref(policy), at, any_terms: false })
    }

    pub fn with(rules: Rules<'a>) -> Self {
        let (meters, statements, findings) = Default::default();
        Self { rules, meters, statements, findings }
    }

    /// An error is for the caller to report. A meter that is refused is reported, with its `place`,
    /// only at the end, when it is known whether it bears on the period.
    pub fn read(&mut self, line: &[u8], place: &str) -> Result<()> {
        let line: serde_json::Value = serde_json::from_slice(line).context("not a usage record")?;
        if let Some(version) = line["version"].as_u64() {
            let version = version.try_into().unwrap_or(u32::MAX);
            anchorite_text::check_version("usage records", version, USAGE_VERSION)?;
        }
        match serde_json::from_value::<Line>(line).context("not a usage record")?.record {
            Record::Meter { meter, tenant, logged_at, attestation } => {
                let logged_at = SystemTime::UNIX_EPOCH + Duration::from_secs(logged_at.into());
                let at = self.rules.at.unwrap_or(logged_at);
                let claims = self.meter(meter, tenant, &attestation, at);
                let account = (tenant, meter.0);
                if !self.meters.get(&account).is_some_and(Result::is_err) {
                    self.meters.insert(
                        account,
                        claims.map_err(|why| format!("{place}: {}", one_line(&why))),
                    );
                }
                Ok(())
            }
            Record::Usage(signed) => self.statement(signed).inspect_err(|_| {
                self.findings.withheld.insert(signed.statement.tenant);
            }),
        }
    }

    fn statement(&mut self, signed: Signed) -> Result<()> {
        ensure!(signed.is_intact(), "the signature does not match the statement");
        let statement = signed.statement;
        let account = self.statements.entry((statement.tenant, statement.meter.0));
        let earlier = account.or_default().insert(statement.sequence, statement);
        ensure!(
            earlier.is_none_or(|earlier| earlier == statement),
            "two statements have the number {}",
            statement.sequence
        );
        Ok(())
    }

    fn meter(
        &mut self,
        meter: PublicKey,
        tenant: TenantId,
        attestation: &serde_json::Value,
        at: SystemTime,
    ) -> Result<ClaimsV2> {
        let attestation = Attestation::from_json(&serde_json::to_vec(attestation)?)?;
        let claims = attestation.unverified_claims()?;
        let expected = Expected {
            tenant,
            binding: METER_BINDING,
            cell_key: meter_fingerprint(meter),
            boot_ca: claims.boot_ca,
        };
        let appraisals = self.rules.policies.iter().map(|policy| {
            let appraisal = policy.appraise(&attestation, &expected, at);
            let mut refusals: Vec<_> = appraisal.refusals().into_iter().cloned().collect();
            refusals.retain(|refusal| !(self.rules.any_terms && is_about_terms(refusal)));
            (refusals, appraisal.simulated())
        });
        let nearest = appraisals.min_by_key(|(refusals, _)| refusals.len());
        let (refusals, simulated) = nearest.context("there is no policy")?;
        if let Some(refusal) = refusals.first() {
            bail!("the meter's attestation is refused: {}", explain(refusal));
        }
        self.findings.simulated |= simulated;
        Ok(claims)
    }

    /// Adds up a period of Unix seconds. If `closed`, each boot needs its last statement.
    pub fn finish(self, period: Range<u64>, closed: bool) -> Findings {
        let Self { meters, mut statements, mut findings, .. } = self;
        for account in meters.keys() {
            statements.entry(*account).or_default();
        }
        let mut boots = BTreeMap::new();
        for (account @ (tenant, meter), statements) in &statements {
            let mut faults = gaps(statements);
            match meters.get(account) {
                Some(Ok(_)) => {}
                None => faults.insert(0, "no accepted attestation names this meter".into()),
                Some(Err(reason)) => {
                    let in_period = statements.values().any(|it| period.contains(&it.time));
                    if faults.is_empty() && !in_period {
                        findings.left_out += 1;
                        continue;
                    }
                    findings.withhold(*tenant, reason.clone());
                }
            }
            for fault in faults {
                findings.withhold(*tenant, format!("tenant {tenant}, meter {meter}: {fault}"));
            }
            let open = statements.values().next_back().is_some_and(|newest| !newest.last);
            if open && closed {
                findings
                    .withhold(*tenant, format!("tenant {tenant}: a boot has no last statement"));
            }
            let Some(Ok(claims)) = meters.get(account) else { continue };
            let (bill, mut before) =
                (findings.bills.entry(*tenant).or_default(), Totals::default());
            for statement in statements.values() {
                if period.contains(&statement.time) {
                    bill.add(&claims.model, statement.totals.since(before));
                }
                before = statement.totals;
            }
            *boots.entry((*tenant, claims.boot_ca)).or_insert(false) |= open;
        }
        for ((tenant, _), open) in boots {
            let bill = findings.bills.entry(tenant).or_default();
            bill.boots += 1;
            bill.open_boots += u32::from(open);
            bill.models.sort_by(|a, b| {
                (&a.model.name, a.model.digest).cmp(&(&b.model.name, b.model.digest))
            });
        }
        findings.bills.retain(|tenant, _| !findings.withheld.contains(tenant));
        findings
    }
}

fn gaps(statements: &BTreeMap<u64, Statement>) -> Vec<String> {
    if statements.is_empty() {
        return vec!["statement 1 is missing".into()];
    }
    let gap = |(first, last)| match first == last {
        true => format!("statement {first} is missing"),
        false => format!("statements {first} to {last} are missing"),
    };
    crate::gaps::gaps(statements.keys().copied()).map(gap).collect()
}

fn is_about_terms(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::Isolation(_) | Refusal::WipeDelay(_) | Refusal::TrafficShaping(_))
}

/// A refusal's own advice is for a tenant who is about to connect.
fn explain(refusal: &Refusal) -> String {
    let advice = match refusal {
        _ if is_about_terms(refusal) => "To bill tenants whatever their terms, add --any-terms.",
        Refusal::Validity(_) | Refusal::ReleaseExpired(_) => "For an older log, add --as-logged.",
        _ => "If you trust that boot, add a --policy that accepts it.",
    };
    let Finding { expected, seen } = refusal.finding();
    format!("{}: expected {expected}, saw {seen}. {advice}", refusal.title())
}

#[cfg(test)]
mod tests {
    use anchorite_protocol::usage::MeterKey;

    use super::*;

    #[test]
    fn no_damaged_statement_is_taken_and_a_key_of_ones_own_bills_nobody() {
        let (key, policy) = (MeterKey::generate(), Policy::default());
        let totals =
            Totals { requests: 3, prompt_tokens: 512, cached_tokens: 256, completion_tokens: 768 };
        let (meter, tenant) = (key.public(), key.public().tenant_id());
        let statement = Statement { meter, tenant, sequence: 1, time: 99, last: true, totals };
        let line = Line { version: USAGE_VERSION, record: Record::Usage(key.sign(statement)) };
        let line = serde_json::to_vec(&line).unwrap();

        let mut rng = fastrand::Rng::with_seed(10);
        for _ in 0..2000 {
            let (mut damaged, at) = (line.clone(), rng.usize(..line.len()));
            match rng.u8(..3) {
                0 => damaged.truncate(at),
                1 => damaged[at] = rng.alphanumeric() as u8,
                _ => drop(damaged.remove(at)),
            }
            let taken = Audit::new(&policy, None).read(&damaged, "").is_ok();
            assert!(!taken || damaged.eq_ignore_ascii_case(&line));
        }

        let mut audit = Audit::new(&policy, None);
        audit.read(&line, "").unwrap();
        let findings = audit.finish(0..100, false);
        assert!(findings.reasons[0].ends_with("no accepted attestation names this meter"));
        assert!(findings.bills.is_empty());
    }
}
