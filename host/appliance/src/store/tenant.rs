//! One tenant's part of the store. A write reserves its room under a lock, and then runs beside others.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use anchorite_protocol::{Hex, TenantId};
use anchorite_wire::{blocks::ACCESS_LIST_NAME, host::StoreAction, status};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{Error, ObjectStore, ObjectStoreExt, path::Path};
use tokio::sync::{Notify, RwLock};

use super::{Found, is_block};
use crate::status::LiveStatus;

/// Replicas write to one bucket, so a listing goes out of date.
const LISTING_LIFE: Duration = Duration::from_secs(60);
const PARALLEL_DELETES: usize = 32;

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    used: SystemTime,
}

#[derive(Default)]
struct Index {
    blocks: HashMap<Path, Block>,
    /// Counted in `blocks` already. None is evicted, since its write could outlast the deletion.
    writing: HashSet<Path>,
    listed: Option<Instant>,
}

impl Index {
    fn bytes(&self) -> u64 {
        self.blocks.values().map(|block| block.size).sum()
    }

    /// Counts a block in, unless it is larger than the quota, and returns those to delete first.
    /// `None` if it must wait for another write to end.
    fn reserve(&mut self, path: &Path, size: u64, quota: u64) -> Option<Vec<(Path, Block)>> {
        let in_flight: u64 =
            self.writing.iter().filter_map(|path| Some(self.blocks.get(path)?.size)).sum();
        if self.writing.contains(path) || (in_flight > 0 && in_flight + size > quota) {
            return None;
        }
        if size <= quota {
            self.blocks.insert(path.clone(), Block { size, used: SystemTime::now() });
            self.writing.insert(path.clone());
        }
        let (mut total, mut evicted) = (self.bytes(), Vec::new());
        if total > quota {
            let idle = self.blocks.iter().filter(|(path, _)| !self.writing.contains(path));
            let mut oldest: BinaryHeap<_> =
                idle.map(|(path, block)| Reverse((block.used, path))).collect();
            while total > quota
                && let Some(Reverse((_, path))) = oldest.pop()
            {
                total -= self.blocks[path].size;
                evicted.push(path.clone());
            }
        }
        Some(evicted.iter().filter_map(|path| self.blocks.remove_entry(path)).collect())
    }
}

pub struct TenantStore {
    store: Arc<dyn ObjectStore>,
    tenant: TenantId,
    live_status: LiveStatus,
    folder: Path,
    index: Mutex<Index>,
    write_ended: Notify,
    listing: tokio::sync::Mutex<()>,
    /// Writes share it. Deleting everything takes it alone, so that no earlier write lands afterwards.
    writes: Arc<RwLock<()>>,
}

impl TenantStore {
    pub fn new(store: Arc<dyn ObjectStore>, tenant: TenantId, live_status: LiveStatus) -> Self {
        let (index, write_ended, listing, writes) = Default::default();
        let folder = tenant.to_string().into();
        Self { store, tenant, live_status, folder, index, write_ended, listing, writes }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the block of a `Get`, and nothing for a missing block or another action. Safe to cancel.
    pub async fn perform(
        self: Arc<Self>,
        action: StoreAction,
        sealed: Bytes,
    ) -> Result<Found, Error> {
        let path = |name| self.folder.clone().join(Hex(name).to_string());
        // Not under a block's name, so that it is neither counted, evicted nor deleted with them.
        let access_list = || self.folder.clone().join("access-list");
        match action {
            StoreAction::Get(ACCESS_LIST_NAME) => {
                return unless_missing(self.read(&access_list()).await);
            }
            StoreAction::Put(ACCESS_LIST_NAME) => {
                drop(self.store.put(&access_list(), sealed.into()).await?)
            }
            StoreAction::Get(name) => return unless_missing(self.get(path(name)).await),
            StoreAction::Put(name) => self.put(path(name), sealed).await?,
            StoreAction::DeleteAll => self.delete_all().await?,
        }
        Ok(Found::default())
    }

    async fn get(&self, path: Path) -> Result<Found, Error> {
        let sealed = self.read(&path).await?;
        if sealed.bytes() > 0 {
            let block = Block { size: sealed.bytes() as u64, used: SystemTime::now() };
            self.index().blocks.insert(path, block);
        }
        Ok(sealed)
    }

    async fn read(&self, path: &Path) -> Result<Found, Error> {
        Found::of(self.store.get(path).await?).await
    }

    async fn put(self: &Arc<Self>, path: Path, sealed: Bytes) -> Result<(), Error> {
        let shared = self.writes.clone().read_owned().await;
        self.refresh().await?;
        let size = sealed.len() as u64;
        let (evicted, quota) = loop {
            let ended = self.write_ended.notified();
            // A tenant that was removed meanwhile gets no more blocks.
            let quota =
                self.live_status.tenant(self.tenant, |it| it.cache.host_storage.quota_bytes);
            let Some(quota) = quota else { return Ok(()) };
            if let Some(evicted) = self.index().reserve(&path, size, quota) {
                break (evicted, quota);
            }
            ended.await;
        };
        // A write goes on if its caller gives up, so the task keeps the lock until it has ended.
        let own = self.clone();
        let write = tokio::spawn(async move {
            let outcome = own.write(&path, (size <= quota).then_some(sealed), evicted).await;
            let mut index = own.index();
            index.writing.remove(&path);
            index.blocks.entry(path).and_modify(|block| block.used = SystemTime::now());
            let (bytes, blocks) = (index.bytes(), index.blocks.len());
            // Rounding up must not make it seem over its quota.
            own.show(status::coarse_bytes(bytes, blocks).min(quota.max(bytes)));
            own.write_ended.notify_waiters();
            drop(shared);
            outcome
        });
        write.await?
    }

    /// A write that fails stays counted, since it may have landed.
    async fn write(
        &self,
        path: &Path,
        sealed: Option<Bytes>,
        evicted: Vec<(Path, Block)>,
    ) -> Result<(), Error> {
        if let Err(error) =
            self.delete(evicted.iter().map(|(path, _)| path.clone()).collect()).await
        {
            let mut index = self.index();
            index.blocks.remove(path);
            index.blocks.extend(evicted);
            return Err(error);
        }
        let Some(sealed) = sealed else { return Ok(()) };
        self.store.put(path, sealed.into()).await.map(drop)
    }

    pub async fn delete_all(&self) -> Result<(), Error> {
        let _alone = self.writes.write().await;
        *self.index() = Index::default();
        self.delete(self.list().await?.into_keys().collect()).await?;
        self.show(0);
        Ok(())
    }

    async fn delete(&self, paths: Vec<Path>) -> Result<(), Error> {
        stream::iter(paths)
            .map(|path| async move { unless_missing(self.store.delete(&path).await) })
            .buffer_unordered(PARALLEL_DELETES)
            .try_collect()
            .await
    }

    fn show(&self, bytes: u64) {
        self.live_status.tenant(self.tenant, |tenant| tenant.cache.host_storage.bytes = bytes);
    }

    /// Every write waits for the first listing. A later one holds up only the write that makes it.
    async fn refresh(&self) -> Result<(), Error> {
        let listed = || self.index().listed;
        let _turn = match self.listing.try_lock() {
            Ok(turn) => turn,
            Err(_) if listed().is_some() => return Ok(()),
            Err(_) => self.listing.lock().await,
        };
        if listed().is_some_and(|listed| listed.elapsed() < LISTING_LIFE) {
            return Ok(());
        }
        let started = SystemTime::now();
        let mut blocks = self.list().await?;
        let index = &mut *self.index();
        for (path, known) in index.blocks.drain() {
            // The listing may have missed what was written while it ran.
            if known.used >= started || index.writing.contains(&path) {
                blocks.insert(path, known);
            } else {
                blocks.entry(path).and_modify(|block| block.used = known.used);
            }
        }
        (index.blocks, index.listed) = (blocks, Some(Instant::now()));
        Ok(())
    }

    async fn list(&self) -> Result<HashMap<Path, Block>, Error> {
        let objects: Vec<_> = self.store.list(Some(&self.folder)).try_collect().await?;
        let ours = objects.into_iter().filter(|it| it.location.filename().is_some_and(is_block));
        Ok(ours
            .map(|it| (it.location, Block { size: it.size, used: it.last_modified.into() }))
            .collect())
    }
}

fn unless_missing<T: Default>(outcome: Result<T, Error>) -> Result<T, Error> {
    match outcome {
        Err(Error::NotFound { .. }) => Ok(T::default()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use object_store::{
        memory::InMemory,
        throttle::{ThrottleConfig, ThrottledStore},
    };
    use tokio::{task::JoinSet, time};

    use super::*;
    use crate::config::Config;

    /// Its writes are slow, and its quota is 1000 bytes.
    fn slow_store() -> Arc<TenantStore> {
        let config = format!(
            "platform = 'simulated'\nmodel = 'm'\nquota.host_storage = 1000\n\
             [[tenant]]\nname = 'ann'\npublic_key = '{}'",
            "ab".repeat(32)
        );
        let (config, live_status) =
            (Config::from_file(config.as_bytes()).unwrap(), LiveStatus::default());
        live_status.set_tenants(&config);
        let slow =
            ThrottleConfig { wait_put_per_call: Duration::from_millis(20), ..Default::default() };
        let store = Arc::new(ThrottledStore::new(InMemory::new(), slow));
        Arc::new(TenantStore::new(store, config.tenants[0].id(), live_status))
    }

    async fn put(store: Arc<TenantStore>, name: u8) {
        store.perform(StoreAction::Put([name; 32]), vec![0; 300].into()).await.unwrap();
    }

    #[tokio::test]
    async fn writes_at_once_never_pass_the_quota_nor_seem_to() {
        let (store, mut rng) = (slow_store(), fastrand::Rng::with_seed(9));
        let mut writes: JoinSet<_> = (0..40).map(|_| put(store.clone(), rng.u8(..12))).collect();
        while let Some(write) = writes.join_next().await {
            write.unwrap();
            assert!(store.list().await.unwrap().len() <= 3);
        }
        assert_eq!(store.list().await.unwrap().len(), 3);
        assert_eq!(store.live_status.status().tenants[0].cache.host_storage.bytes, 1000);
    }

    #[tokio::test]
    async fn a_write_that_its_caller_gave_up_does_not_outlive_a_deletion() {
        for (deletes, left) in [(true, 0), (false, 1)] {
            let store = slow_store();
            let ended = store.write_ended.notified();
            assert!(time::timeout(Duration::ZERO, put(store.clone(), 1)).await.is_err());
            if deletes {
                store.delete_all().await.unwrap();
            }
            ended.await;
            assert_eq!(store.list().await.unwrap().len(), left);
        }
    }
}
