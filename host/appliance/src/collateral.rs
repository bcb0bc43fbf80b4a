//! Keeps the guest supplied with the vendor collateral that it asks for.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Instant, SystemTime},
};

use anchorite_collateral::Fetcher;
use anchorite_protocol::Hex;
use anchorite_verify::google;
use anchorite_wire::{
    host::{Order, ToGuest},
    link::Outbox,
};
use anyhow::{Context, Result};
use tokio::{runtime::Handle, task::spawn_blocking};

use crate::{config::Config, log::Code, status::LiveStatus};

pub fn fetcher(config: &Config) -> Result<Fetcher> {
    let cache =
        config.folder.join(config.collateral_cache.as_deref().unwrap_or("collateral".as_ref()));
    Fetcher::new(&cache, config.collateral.clone())
        .with_context(|| format!("cannot use {}", cache.display()))
}

/// Adds Google's endorsement of this firmware. A policy that lists the MRTD itself needs none.
pub async fn with_endorsement(
    release: Option<String>,
    config: &Config,
    mrtd: Hex<48>,
) -> Result<Option<String>> {
    let mut fetcher = fetcher(config)?;
    Ok(match spawn_blocking(move || fetcher.endorsement(mrtd, SystemTime::now())).await? {
        Ok(endorsement) => Some(google::staple(release.as_deref(), &endorsement)),
        Err(problem) => {
            Code::CollateralFailed.log(format_args!("cannot fetch {problem}; SIGHUP tries again"));
            release
        }
    })
}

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
