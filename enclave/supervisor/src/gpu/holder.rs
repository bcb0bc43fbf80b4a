//! Keeps the one copy of the weights that engines share, and has it compared with its source.

use std::{convert::Infallible, os::fd::OwnedFd, time::Duration};

use anchorite_attester::Target;
use anchorite_wire::{
    gpu::{Compare, Compared, Hold},
    link::Link,
    role::Role,
    socket::{self, Packet},
};
use anyhow::{Context, Result, bail, ensure};
use tokio::time;

use super::Starter;
use crate::{child::Child, model::SealedModel};

pub struct Holder {
    _process: Child,
    link: Link,
    /// What an engine imports.
    pub copy: OwnedFd,
    interval: Duration,
    patience: Duration,
}

impl Holder {
    pub(super) async fn start(
        starter: &Starter<'_>,
        target: &Target,
        model: &SealedModel,
        interval: Duration,
    ) -> Result<Self> {
        let hold = Packet::with_descriptors(Hold, [model.weights.try_clone()?]);
        let (_process, link, started) = starter.start(Role::Holder, target, hold).await?;
        let [copy] = socket::exactly(started.descriptors)?;
        Ok(Self { _process, link, copy, interval, patience: super::copying_time(model) })
    }

    /// Returns once the weights can no longer be trusted.
    pub async fn guard(&self) -> Result<Infallible> {
        const LOST: &str = "the holder of the shared weights has failed, so nothing checks them";
        loop {
            if time::timeout(self.interval, self.link.receive::<Compared>()).await.is_ok() {
                bail!(LOST);
            }
            self.link.send(Compare).await.context(LOST)?;
            let answer = time::timeout(self.patience, self.link.receive::<Compared>()).await;
            ensure!(
                answer.context(LOST)?.context(LOST)?.message.intact,
                "the shared weights on the GPU have been changed, so the appliance has stopped"
            );
        }
    }
}
