//! Sealed blocks on the host, in a folder or a bucket, each tenant's within its quota.

mod found;
mod s3;
mod tenant;

use std::{
    collections::HashMap,
    env, fs,
    path::Path as FilePath,
    sync::{Arc, Mutex, PoisonError},
};

use anchorite_protocol::{Hex, TenantId};
use anyhow::{Context, Result};
pub use found::Found;
use object_store::{ObjectStore, local::LocalFileSystem, path::Path, prefix::PrefixStore};
pub use tenant::TenantStore;

use crate::{
    config::{Config, StoreConfig},
    status::LiveStatus,
};

/// A running appliance's store. All that is done for one tenant goes through one [`TenantStore`].
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    live_status: LiveStatus,
    tenants: Mutex<HashMap<TenantId, Arc<TenantStore>>>,
}

impl Store {
    /// For the start of an appliance, when nothing else writes to its folder.
    pub fn open(config: &Config, live_status: LiveStatus) -> Result<Self> {
        if let StoreConfig::Folder(folder) = config.store() {
            remove_unfinished_writes(&config.folder.join(folder));
        }
        Ok(Self { objects: connect(config)?, live_status, tenants: Mutex::default() })
    }

    pub fn of(&self, tenant: TenantId) -> Arc<TenantStore> {
        let new =
            || Arc::new(TenantStore::new(self.objects.clone(), tenant, self.live_status.clone()));
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        tenants.entry(tenant).or_insert_with(new).clone()
    }
}

/// Deletes all of a tenant's blocks, when no appliance runs.
pub async fn purge(config: Config, tenant: TenantId) -> Result<()> {
    Ok(TenantStore::new(connect(&config)?, tenant, LiveStatus::default()).delete_all().await?)
}

fn connect(config: &Config) -> Result<Arc<dyn ObjectStore>> {
    match &config.store() {
        StoreConfig::Folder(folder) => {
            let folder = config.folder.join(folder);
            // The folder is made with the first block. If it cannot be, only caching is lost.
            let mut whole = env::current_dir()?;
            for part in folder.components() {
                whole.push(part);
                whole = whole.canonicalize().unwrap_or(whole);
            }
            let prefix = Path::from_absolute_path(whole)
                .context("the store's `folder` is not a usable path")?;
            Ok(Arc::new(PrefixStore::new(LocalFileSystem::new(), prefix)))
        }
        StoreConfig::S3(bucket) => s3::open(bucket),
    }
}

/// A block is written as `NAME#N` and then renamed. Listings leave such files out.
fn remove_unfinished_writes(folder: &FilePath) {
    let entries = |folder: &FilePath| fs::read_dir(folder).into_iter().flatten().flatten();
    for file in entries(folder).flat_map(|tenant| entries(&tenant.path())) {
        let name = file.file_name();
        if name
            .to_str()
            .and_then(|name| name.split_once('#'))
            .is_some_and(|(name, _)| is_block(name))
        {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// Whatever else lies in the store is not ours to count or delete.
fn is_block(name: &str) -> bool {
    name.parse::<Hex<32>>().is_ok()
}
