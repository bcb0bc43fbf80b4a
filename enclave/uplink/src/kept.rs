//! What a launcher must hear even if it was away when it was said.

use std::{collections::VecDeque, mem::discriminant};

use anchorite_wire::host::{FromGuest, Report};

use crate::protocol::Up;

/// Some 250,000 statements. Past it, one that no launcher hears is lost, and the log shows a gap.
const MAX_RECORD_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Kept {
    /// The latest of each kind of report that describes the boot.
    state: Vec<Report>,
    records: VecDeque<(u64, Report)>,
    record_bytes: usize,
    last_number: u64,
}

fn bytes_of(record: &Report) -> usize {
    512 + if let Report::Meter { attestation, .. } = record { attestation.len() } else { 0 }
}

impl Kept {
    /// Returns what to send now.
    pub fn note(&mut self, message: FromGuest) -> Up {
        use Report::{Attesting, Failed, Meter, Models, Ready, Usage, WantCollateral};
        match message {
            FromGuest::Report(record @ (Meter { .. } | Usage(_))) => {
                self.last_number += 1;
                if self.record_bytes < MAX_RECORD_BYTES {
                    self.record_bytes += bytes_of(&record);
                    self.records.push_back((self.last_number, record.clone()));
                }
                return Up::Record(self.last_number, record);
            }
            FromGuest::Report(
                ref report @ (Models(_)
                | Ready { .. }
                | Failed(_)
                | Attesting { .. }
                | WantCollateral(_)),
            ) => {
                self.state.retain(|earlier| discriminant(earlier) != discriminant(report));
                self.state.push(report.clone());
            }
            _ => {}
        }
        Up::Guest(message)
    }

    pub fn forget_up_to(&mut self, logged: u64) {
        while let Some((_, record)) = self.records.pop_front_if(|it| it.0 <= logged) {
            self.record_bytes -= bytes_of(&record);
        }
    }

    pub fn replay(&self) -> Vec<Up> {
        let state = self.state.iter().map(|report| Up::Guest(FromGuest::Report(report.clone())));
        state.chain(self.records.iter().map(|it| Up::Record(it.0, it.1.clone()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use anchorite_protocol::{Hex, PublicKey};

    use super::*;

    #[test]
    fn a_record_is_replayed_until_it_is_logged_and_only_the_latest_state_is() {
        let (mut kept, meter) = (Kept::default(), PublicKey(Hex([1; 32])));
        for size in [1, 2, MAX_RECORD_BYTES, 4] {
            let record =
                Report::Meter { meter, tenant: meter.tenant_id(), attestation: vec![0; size] };
            for report in [record, Report::Failed(size.to_string()), Report::HostStrayed] {
                kept.note(FromGuest::Report(report));
            }
        }
        kept.forget_up_to(1);
        let said = |up| match up {
            Up::Record(number, _) => format!("record {number}"),
            Up::Guest(FromGuest::Report(Report::Failed(text))) => text,
            _ => "another".into(),
        };
        assert_eq!(
            Vec::from_iter(kept.replay().into_iter().map(said)),
            ["4", "record 2", "record 3"]
        );
        kept.forget_up_to(4);
        assert_eq!(kept.record_bytes, 0);
    }
}
