//! Keeps the guest supplied with the vendor collateral that it asks for.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Instant, SystemTime},
};

use anchorite_collateral::Fetcher;
use anchorite_wire::{
    host::{Order, ToGuest},
    link::Outbox,
};
use anyhow::Result;
use tokio::runtime::Handle;

use crate::{log::Code, status::LiveStatus};

/// Returns where to send the guest's requests. The thread ends when that is dropped.
pub fn keep_fresh(
    fetcher: Fetcher,
    guest: Outbox<ToGuest>,
    live_status: LiveStatus,
) -> mpsc::Sender<Vec<u8>> {
    live_status.set_collateral_gap(Some("no collateral has been fetched yet".into()));
    let ((sender, requests), runtime) = (mpsc::channel(), Handle::current());
    thread::spawn(move || {
        supply(fetcher, &requests, &live_status, |collateral| {
            Ok(runtime.block_on(guest.send(ToGuest::Order(Order::Collateral(collateral))))?)
        })
    });
    sender
}

fn supply(
    mut fetcher: Fetcher,
    requests: &mpsc::Receiver<Vec<u8>>,
    live_status: &LiveStatus,
    hand_in: impl Fn(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let (mut wanted, mut reported) = (requests.recv()?, Vec::new());
    loop {
        let refresh = fetcher.refresh(&postcard::from_bytes(&wanted)?, SystemTime::now());
        for problem in refresh.problems.iter().filter(|problem| !reported.contains(*problem)) {
            Code::CollateralFailed.log(format_args!("cannot refresh {problem}"));
        }
        hand_in(postcard::to_stdvec(&refresh.collateral)?)?;
        live_status.set_collateral_gap(
            refresh.gap().map(|document| format!("{document} is missing or expired")),
        );
        reported = refresh.problems;

        // The guest repeats itself, and asks for something else after a firmware update.
        let due = Instant::now() + refresh.again_in;
        wanted = loop {
            match requests.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(same) if same == wanted => {}
                Ok(other) => break other,
                Err(RecvTimeoutError::Timeout) => break wanted,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use anchorite_verify::{Collateral, CollateralRequest};

    use super::*;

    #[test]
    fn a_repeated_request_is_answered_once() {
        let folder = tempfile::tempdir().unwrap();
        let ((guest, requests), (answers, received)) = (mpsc::channel(), mpsc::channel());
        // It asks for nothing, so no service is called.
        let request =
            postcard::to_stdvec(&CollateralRequest { amd: None, intel: None, nvidia: None })
                .unwrap();
        [request.clone(), request]
            .into_iter()
            .try_for_each(move |request| guest.send(request))
            .unwrap();
        let fetcher = Fetcher::new(folder.path(), Default::default()).unwrap();
        let live_status = LiveStatus::default();
        live_status.set_collateral_gap(Some("not yet".into()));
        supply(fetcher, &requests, &live_status, move |answer| Ok(answers.send(answer)?)).unwrap();
        assert_eq!(live_status.cannot_attest(), None);
        let decoded =
            received.iter().map(|answer| postcard::from_bytes::<Collateral>(&answer).is_ok());
        assert_eq!(decoded.collect::<Vec<_>>(), [true]);
    }
}
