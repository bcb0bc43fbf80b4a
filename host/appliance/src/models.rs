//! The models of one boot: their files, their names, and which tenant may use which.

use std::{cell::Cell, io::Write};

use anchorite_models::{ModelFiles, Switches};
use anchorite_protocol::{Device, ModelKind, Precision};
use anchorite_wire::{
    host::{ModelOffer, Order, Quota},
    model::ModelSet,
};
use anyhow::{Context, Result, anyhow};

use crate::config::{Config, TenantConfig};

/// What the guest's loader would make of these files, as far as that shows without the weights.
pub fn check_model(mut files: &[u8], precision: Precision, device: Device) -> Result<ModelKind> {
    anchorite_loader::check(&mut files, precision, device)
        .map_err(|cause| anyhow!("cannot load the model: {cause}"))
}

pub struct Archives(Vec<ModelFiles>);

impl Archives {
    pub fn write(&self, out: &mut impl Write, doing: &str) -> Result<()> {
        self.0.iter().try_for_each(|model| model.write_archive(out, doing))
    }
}

pub struct Models {
    pub offers: Vec<ModelOffer>,
    pub kinds: Vec<ModelKind>,
}

impl Models {
    /// This may download.
    pub fn find(config: &Config) -> Result<(Self, Archives)> {
        let (mut models, mut archives) =
            (Self { offers: Vec::new(), kinds: Vec::new() }, Vec::new());
        let (all, device) = (config.all_models(), config.device.unwrap_or(Device::Cpu));
        for model in &all {
            let (precision, kind) =
                (model.precision.unwrap_or(config.precision()), Cell::new(ModelKind::Chat));
            let check =
                |files: &[u8]| check_model(files, precision, device).map(|found| kind.set(found));
            let switches = Switches {
                sampling_defaults: model.sampling_defaults,
                bf16_inputs: model.bf16_inputs,
            };
            let files = ModelFiles::find(&model.source, &config.folder, switches, &check);
            let files = if all.len() > 1 { files.context(model.source.clone())? } else { files? };
            models.offers.push(ModelOffer {
                name: model.name.as_ref().unwrap_or(&files.name).trim().into(),
                aliases: model.aliases.iter().map(|alias| alias.trim().into()).collect(),
                precision,
                archive_bytes: files.archive_bytes()?,
            });
            models.kinds.push(kind.get());
            archives.push(files);
        }
        models.roster(config)?;
        Ok((models, Archives(archives)))
    }

    /// `None` where the setup says it all, as it must for a guest of the first release.
    pub fn order(&self) -> Option<Order> {
        let is_plain = matches!(&self.offers[..], [only] if only.aliases.is_empty());
        (!is_plain).then(|| Order::Models(self.offers.clone()))
    }

    /// The tenants that are not suspended.
    pub fn roster(&self, config: &Config) -> Result<Order> {
        let active = config.tenants.iter().filter(|tenant| !tenant.suspended);
        let sets = active.map(|tenant| self.of(tenant)).collect::<Result<Vec<_>>>()?;
        let (roster, usual) = (config.roster(), Quota::default_adapter_bytes(config.on_gpu()));
        if self.offers.len() == 1 && roster.iter().all(|it| it.quota.adapter_bytes == usual) {
            return Ok(Order::Roster(roster));
        }
        let full = roster.into_iter().zip(sets).map(|(it, set)| (it, set, it.quota.adapter_bytes));
        Ok(Order::RosterInFull(full.collect()))
    }

    fn of(&self, tenant: &TenantConfig) -> Result<ModelSet> {
        let Some(names) = &tenant.models else { return Ok(ModelSet::ALL) };
        let index = |name: &String| {
            let answers =
                |it: &ModelOffer| it.aliases.iter().chain([&it.name]).any(|own| own == name.trim());
            self.offers.iter().position(answers).with_context(|| {
                let served: Vec<_> =
                    self.offers.iter().map(|it| format!("`{}`", it.name)).collect();
                let (tenant, served) = (&tenant.name, served.join(", "));
                format!(
                    "tenant `{tenant}` is given the model `{name}`, but this boot has only {served}"
                )
            })
        };
        Ok(ModelSet::of(names.iter().map(index).collect::<Result<Vec<_>>>()?))
    }
}
