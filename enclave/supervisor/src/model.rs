//! Hashes each model on its way to a loader, and seals what the loader makes of it.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    time::Duration,
};

use anchorite_protocol::{
    Device, Hex, Isolation, ModelKind, Precision, model::ModelHasher, usage::MeterKey,
};
use anchorite_wire::{
    control::{Load, Loaded, Summary},
    host::{ModelOffer, Setup, Tenant},
    model::Listing,
    role::Role,
    socket::{self, Packet},
};
use anyhow::{Context, Result, anyhow};

use crate::child::Spawner;

pub struct SealedModel {
    /// Its place among the appliance's models.
    pub index: usize,
    pub listing: Listing,
    pub precision: Precision,
    pub device: Device,
    /// Sealed memfds: the one for engines, and the one for cells.
    pub weights: OwnedFd,
    pub metadata: OwnedFd,
    pub weight_bytes: u64,
    /// Signs the usage of this model. Its attestation names no other.
    pub meter: MeterKey,
}

impl SealedModel {
    /// Only a model that writes text gains from a shared batch, so any other has an engine for each tenant.
    pub fn is_pooled_for(&self, tenant: &Tenant) -> bool {
        tenant.terms.isolation == Isolation::Pooled && self.listing.kind == ModelKind::Chat
    }
}

/// The setup's device is for the models that write text. The others run on the CPU.
pub async fn load_all(
    spawner: &Spawner,
    archives: OwnedFd,
    offers: &[ModelOffer],
    setup: &Setup,
) -> Result<Vec<SealedModel>> {
    let mut models = Vec::new();
    for (index, offer) in offers.iter().enumerate() {
        let model = load(spawner, archives.try_clone()?, index, offer, setup).await;
        models.push(if offers.len() > 1 { model.context(offer.name.clone())? } else { model? });
    }
    Ok(models)
}

async fn load(
    spawner: &Spawner,
    archives: OwnedFd,
    index: usize,
    offer: &ModelOffer,
    setup: &Setup,
) -> Result<SealedModel> {
    let device = setup.compute.device();
    let ModelOffer { name, aliases, precision, archive_bytes } = offer.clone();
    let (mut loader, link) = spawner.start(Role::Loader.into()).await?;
    let (near, far) = socket::wide_pair()?;
    link.send(Packet::with_descriptors(Load(precision, device, setup.threads), [far])).await?;
    let archive = File::from(archives).take(archive_bytes);
    let pump = tokio::task::spawn_blocking(move || pump(archive, near.into(), precision));

    let answer = link
        .receive::<Loaded>()
        .await
        .context("the model loader ended; is there enough memory?")?;
    let Summary { kind, context_tokens } =
        answer.message.0.map_err(|cause| anyhow!("cannot load the model: {cause}"))?;
    let [weights, metadata] = socket::exactly(answer.descriptors)?;
    loader.end(Duration::ZERO).await;
    anchorite_sys::seal(&weights)
        .and(anchorite_sys::seal(&metadata))
        .context("cannot seal the model")?;
    let digest = pump.await?.context("cannot read the model")?;
    Ok(SealedModel {
        index,
        listing: Listing { name, aliases, kind, context_tokens, digest },
        precision,
        device: if kind == ModelKind::Chat { device } else { Device::Cpu },
        weight_bytes: rustix::fs::fstat(&weights)?.st_size as u64,
        weights,
        metadata,
        meter: MeterKey::generate(),
    })
}

/// Each byte is read from the host once, so what is hashed is what is used.
fn pump(mut archive: impl Read, mut loader: File, precision: Precision) -> io::Result<Hex<32>> {
    let (mut hasher, mut buffer) = (ModelHasher::new(precision), vec![0; 256 << 10]);
    loop {
        match archive.read(&mut buffer)? {
            0 => return Ok(hasher.finish()),
            read => hasher.write_all(&buffer[..read]).and(loader.write_all(&buffer[..read]))?,
        }
    }
}
