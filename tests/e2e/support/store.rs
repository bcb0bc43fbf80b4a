//! The host's store. With `S3_ENDPOINT` set, as in `tests/run cluster`, it is that server's bucket
//! `blocks`.

use std::{env, fs, sync::Arc};

use anchorite_protocol::{Hex, random};
use futures_util::TryStreamExt;
use object_store::{
    ObjectMeta, ObjectStore, aws::AmazonS3Builder, local::LocalFileSystem, prefix::PrefixStore,
};

use super::Rig;

/// An appliance, and the host's own view of its store.
pub fn rig_and_store(
    settings: &str,
    start: impl FnOnce(&str) -> Rig,
) -> (Rig, Arc<dyn ObjectStore>) {
    let Ok(endpoint) = env::var("S3_ENDPOINT") else {
        let rig = start(settings);
        fs::create_dir_all(rig.path("blocks")).unwrap();
        let store = LocalFileSystem::new_with_prefix(rig.path("blocks")).unwrap();
        return (rig, Arc::new(store));
    };
    let prefix = Hex(random::<8>()).to_string();
    let rig = start(&format!(
        "{settings}\n[store.s3]\nendpoint = '{endpoint}'\nbucket = 'blocks'\nprefix = '{prefix}'"
    ));
    let bucket = AmazonS3Builder::new()
        .with_endpoint(endpoint)
        .with_allow_http(true)
        .with_bucket_name("blocks")
        .with_access_key_id(env::var("AWS_ACCESS_KEY_ID").unwrap())
        .with_secret_access_key(env::var("AWS_SECRET_ACCESS_KEY").unwrap());
    (rig, Arc::new(PrefixStore::new(bucket.build().unwrap(), prefix)))
}

pub async fn list(store: &dyn ObjectStore) -> Vec<ObjectMeta> {
    let mut objects: Vec<_> = store.list(None).try_collect().await.unwrap();
    objects.sort_by(|a, b| a.location.cmp(&b.location));
    objects
}
