//! In place of `gpu`, for the CPU image. [`Never`] has no value, so only the refusal in [`find`] can run.

use std::{convert::Infallible, os::fd::OwnedFd};

use anchorite_wire::{
    gpu::{Compute, Driver},
    host::{RosterRefusal, Setup, Tenant},
    link::Link,
};
use anyhow::{Result, bail};

use crate::{child::Spawner, model::SealedModel, spec::ChildSpec};

pub enum Never {}
pub type GpuReservation = Never;

pub struct Gpu {
    pub pool: Never,
    pub engines: u16,
}

pub fn find(_: &Driver, _: Compute, _: Option<&str>) -> Result<Never> {
    bail!("`device` is cuda, and this image was built without a GPU's driver")
}

impl Gpu {
    pub async fn open(
        _: Driver,
        card: Never,
        _: &Spawner,
        _: &[SealedModel],
        _: &Setup,
    ) -> Result<Self> {
        match card {}
    }
    pub fn bytes_for(&self, _: &Tenant, _: &SealedModel) -> Option<u64> {
        match self.pool {}
    }
    pub fn admit(&self, _: &Tenant, _: &[&SealedModel]) -> Result<(), RosterRefusal> {
        match self.pool {}
    }
    pub fn on_device(&self, _: ChildSpec, _: &Never, _: &SealedModel) -> ChildSpec {
        match self.pool {}
    }
    pub fn shared_copy(&self, _: &SealedModel) -> Option<&OwnedFd> {
        match self.pool {}
    }
    pub async fn engine_started(&self, _: &Link, _: &Never, _: &SealedModel) -> Result<()> {
        match self.pool {}
    }
    pub async fn guard(&self) -> Result<Infallible> {
        match self.pool {}
    }
}

impl Never {
    pub async fn acquire<T>(&self, _: u64, _: impl Fn() -> T) -> Self {
        match *self {}
    }
    pub fn take_unwanted(&self, _: u64) -> Option<Self> {
        match *self {}
    }
    pub async fn crowded(&self) {}
    pub async fn let_others_pass(&self) {}
}
