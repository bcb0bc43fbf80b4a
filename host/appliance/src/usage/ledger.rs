//! Takes each signed record to the usage log, or else to standard error. None is dropped.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Write},
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anchorite_files::usage_log::{Line, Record};
use anchorite_protocol::{Hex, TenantId, usage::USAGE_VERSION};
use anyhow::{Context, Result, ensure};

use super::file::LogFile;
use crate::{appliance::Ending, log::Code};

/// Records wait in memory while the file cannot be written. Past this, they are printed.
const MAX_UNWRITTEN_BYTES: usize = 256 << 20;
const RETRY: Duration = Duration::from_secs(10);
/// A disk that hangs must not keep the records from being printed.
const LAST_WRITE_WAIT: Duration = Duration::from_secs(5);

/// What has arrived for one tenant in this boot, by meter.
type Account = BTreeMap<Hex<32>, Progress>;

#[derive(Default)]
struct Progress {
    attested: bool,
    stated: bool,
    closed: bool,
}

#[derive(Default)]
struct State {
    accounts: BTreeMap<TenantId, Account>,
    unwritten: VecDeque<Arc<str>>,
    unwritten_bytes: usize,
    printed: usize,
    /// An earlier launcher may have logged a meter's attestation.
    resumed: bool,
    closing: bool,
    finished: bool,
}

pub struct Ledger {
    path: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
    limit: usize,
    print: fn(&str),
}

/// Standard error may be a file on the same full disk.
fn print(lines: &str) {
    let lines = lines.as_bytes();
    let _ = io::stderr().write_all(lines).or_else(|_| io::stdout().write_all(lines));
}

impl Ledger {
    pub fn open(path: PathBuf) -> Result<Arc<Self>> {
        Self::with_limit(path, MAX_UNWRITTEN_BYTES, print)
    }

    fn with_limit(path: PathBuf, limit: usize, print: fn(&str)) -> Result<Arc<Self>> {
        let mut file = LogFile::new(path.clone());
        file.append("")
            .with_context(|| format!("cannot write {}, the `usage_log`", path.display()))?;
        let (state, changed) = Default::default();
        let ledger = Arc::new(Self { path, state, changed, limit, print });
        let writer = ledger.clone();
        thread::spawn(move || writer.keep(file));
        Ok(ledger)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, most: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), most, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Notes that a tenant has had an engine, and so is likely to be owed a statement.
    pub(crate) fn expect(&self, tenant: TenantId) {
        self.state().accounts.entry(tenant).or_default();
    }

    pub(crate) fn resume(&self) {
        self.state().resumed = true;
    }

    pub fn add(&self, record: Record) {
        let mut state = self.state();
        let resumed = state.resumed;
        match &record {
            Record::Meter { tenant, meter, .. } => {
                state.accounts.entry(*tenant).or_default().entry(meter.0).or_default().attested =
                    true;
            }
            Record::Usage(signed) => {
                let account = state.accounts.entry(signed.statement.tenant).or_default();
                let meter = account.entry(signed.statement.meter.0).or_default();
                (meter.stated, meter.closed) = (true, signed.statement.last);
                meter.attested |= resumed;
            }
        }
        let line = serde_json::to_string(&Line { version: USAGE_VERSION, record });
        let line = line.expect("a record is JSON") + "\n";
        if state.unwritten_bytes + line.len() <= self.limit {
            state.unwritten_bytes += line.len();
            state.unwritten.push_back(line.into());
            self.changed.notify_all();
        } else {
            self.spill(&mut state, &[line.into()]);
        }
    }

    fn spill(&self, state: &mut State, lines: &[Arc<str>]) {
        if state.printed == 0 {
            Code::UsagePrinted.log(format_args!(
                "cannot write {}, so its records are printed: append each line that starts with \
                 {{\"version\" to it",
                self.path.display()
            ));
        }
        (self.print)(&lines.concat());
        state.printed += lines.len();
    }

    fn keep(&self, mut file: LogFile) {
        let mut failing = false;
        loop {
            let closing = self
                .wait(RETRY, |state| state.closing || !(failing || state.unwritten.is_empty()))
                .closing;
            let recovered = file.recover(self.limit);
            let mut state = self.state();
            for line in recovered.iter().flat_map(|lines| lines.split_inclusive('\n').rev()) {
                state.unwritten_bytes += line.len();
                state.unwritten.push_front(line.into());
            }
            let lines = Vec::from(state.unwritten.clone());
            drop(state);

            let text = lines.concat();
            let outcome = if text.is_empty() { Ok(()) } else { file.append(&text) };
            let mut state = self.state();
            match &outcome {
                Ok(()) => {
                    state.unwritten.drain(..lines.len());
                    state.unwritten_bytes -= text.len();
                }
                Err(_) if failing && !closing => {}
                Err(error) => Code::UsageLogFailed
                    .log(format_args!("cannot write {}: {error}", self.path.display())),
            }
            if failing && outcome.is_ok() {
                Code::UsageLogRecovered.log(format_args!(
                    "the records that waited are written to {}",
                    self.path.display()
                ));
            }
            failing = outcome.is_err();
            if closing {
                state.finished = true;
                return self.changed.notify_all();
            }
        }
    }

    /// Call it once, when the guest has ended. It prints what the log has not taken, and fails
    /// unless the log holds all the usage of the boot. `name` gives the operator's name for a tenant.
    pub(crate) fn close(&self, ending: Ending, name: impl Fn(TenantId) -> String) -> Result<()> {
        self.state().closing = true;
        self.changed.notify_all();
        let mut state = self.wait(LAST_WRITE_WAIT, |state| state.finished);
        let lines = Vec::from(state.unwritten.clone());
        if !lines.is_empty() {
            self.spill(&mut state, &lines);
        }
        let printed = (state.printed > 0).then(|| {
            format!(
                "{} lacks signed usage: append the {} lines printed above that start with {{\"version\"",
                self.path.display(),
                state.printed
            )
        });
        let unsigned = unsigned(&state.accounts, ending, name);
        unsigned.iter().for_each(|problem| Code::UsageUnsigned.log(problem));
        let unsigned = unsigned.map(|_| "usage may be missing from the bill".into());
        let problems: Vec<_> = printed.into_iter().chain(unsigned).collect();
        ensure!(problems.is_empty(), problems.join("; "));
        Ok(())
    }
}

/// Says what the guest has left unsigned, if it may have.
fn unsigned(
    accounts: &BTreeMap<TenantId, Account>,
    ending: Ending,
    name: impl Fn(TenantId) -> String,
) -> Option<String> {
    // A tenant whose requests were all refused has had an engine, and still gets no statement.
    let owed =
        |account: &Account| account.values().any(|it| it.stated) || ending != Ending::InOrder;
    let settled = |account: &Account| {
        !account.is_empty() && account.values().all(|it| it.closed && it.attested)
    };
    let open = accounts.iter().filter(|(_, it)| owed(it) && !settled(it));
    let names: Vec<_> = open.map(|(tenant, _)| name(*tenant)).collect();
    if !names.is_empty() {
        return Some(format!(
            "the guest ended without an attested last statement for {}, so the latest usage may be lost",
            names.join(", ")
        ));
    }
    // A guest that has stalled does not say whom it has served.
    (ending == Ending::CutShort).then(|| {
        "the guest did not stop in order, so what tenants may have used is not signed".into()
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use anchorite_protocol::usage::{MeterKey, Statement, Totals};

    use super::*;

    #[test]
    fn records_past_the_bound_are_printed_at_once_and_the_rest_at_the_end() {
        static PRINTED: Mutex<String> = Mutex::new(String::new());
        let printed = || PRINTED.lock().unwrap().lines().count();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let print = |lines: &str| PRINTED.lock().unwrap().push_str(lines);
        let ledger = Ledger::with_limit(path.clone(), 2000, print).unwrap();
        fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();

        let key = MeterKey::generate();
        let (meter, tenant, totals) = (key.public(), key.public().tenant_id(), Totals::default());
        ledger.add(Record::Meter { meter, tenant, logged_at: 0, attestation: 0.into() });
        for sequence in 1..=20 {
            let last = sequence == 20;
            let statement = Statement { meter, tenant, sequence, time: 0, last, totals };
            ledger.add(Record::Usage(key.sign(statement)));
        }
        assert!((10..21).contains(&printed()), "{}", printed());
        let error = ledger.close(Ending::InOrder, |id| id.to_string()).unwrap_err().to_string();
        assert!(error.contains("the 21 lines") && !error.contains("bill"), "{error}");
        let lines = PRINTED.lock().unwrap();
        assert!((1..=20).all(|n| lines.matches(&format!("\"sequence\":{n},")).count() == 1));
    }

    #[test]
    fn usage_counts_as_unsigned_only_where_the_guest_may_owe_some() {
        let tenant = MeterKey::generate().public().tenant_id();
        let account = |attested, stated, closed| {
            Some(Account::from([(Hex([0; 32]), Progress { attested, stated, closed })]))
        };
        for (account, expected) in [
            (None, [false, false, true]),
            (account(false, false, false), [false, true, true]),
            (account(true, true, false), [true; 3]),
            (account(false, true, true), [true; 3]),
            (account(true, true, true), [false, false, true]),
        ] {
            let accounts = account.map(|account| (tenant, account)).into_iter().collect();
            let found = [Ending::InOrder, Ending::Silent, Ending::CutShort]
                .map(|ending| unsigned(&accounts, ending, |id| id.to_string()).is_some());
            assert_eq!(found, expected);
        }
    }
}
