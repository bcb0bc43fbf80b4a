//! Hashes the model on its way to the loader, and seals what the loader makes of it.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    time::Duration,
};

use anchorite_protocol::{Device, Hex, Precision, model::ModelHasher};
use anchorite_wire::{
    control::{Load, Loaded},
    role::Role,
    socket::{self, Packet},
};
use anyhow::{Context, Result, anyhow};

use crate::child::Spawner;

pub struct SealedModel {
    pub digest: Hex<32>,
    /// Sealed memfds: the one for engines, and the one for cells.
    pub weights: OwnedFd,
    pub metadata: OwnedFd,
    pub weight_bytes: u64,
}

impl SealedModel {
    pub async fn load(
        spawner: &Spawner,
        archive: OwnedFd,
        precision: Precision,
        device: Device,
    ) -> Result<Self> {
        let (mut loader, link) = spawner.start(Role::Loader.into()).await?;
        let (near, far) = socket::wide_pair()?;
        link.send(Packet::with_descriptors(Load(precision, device), [far])).await?;
        let pump =
            tokio::task::spawn_blocking(move || pump(archive.into(), near.into(), precision));

        let answer = link
            .receive::<Loaded>()
            .await
            .context("the model loader ended; is there enough memory?")?;
        answer.message.0.map_err(|cause| anyhow!("cannot load the model: {cause}"))?;
        let [weights, metadata] = socket::exactly(answer.descriptors)?;
        loader.end(Duration::ZERO).await;
        anchorite_sys::seal(&weights)
            .and(anchorite_sys::seal(&metadata))
            .context("cannot seal the model")?;
        let weight_bytes = rustix::fs::fstat(&weights)?.st_size as u64;
        Ok(Self {
            weight_bytes,
            digest: pump.await?.context("cannot read the model")?,
            weights,
            metadata,
        })
    }
}

/// Each byte is read from the host once, so what is hashed is what is used.
fn pump(mut archive: File, mut loader: File, precision: Precision) -> io::Result<Hex<32>> {
    let (mut hasher, mut buffer) = (ModelHasher::new(precision), vec![0; 256 << 10]);
    loop {
        match archive.read(&mut buffer)? {
            0 => return Ok(hasher.finish()),
            read => hasher.write_all(&buffer[..read]).and(loader.write_all(&buffer[..read]))?,
        }
    }
}
