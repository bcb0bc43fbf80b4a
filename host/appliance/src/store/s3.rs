//! Opens an S3 bucket.

use std::{env, sync::Arc};

use anyhow::{Context, Result};
use object_store::{ObjectStore, RetryConfig, aws::AmazonS3Builder, prefix::PrefixStore};

use crate::config::S3Config;

pub fn open(config: &S3Config) -> Result<Arc<dyn ObjectStore>> {
    // Without explicit credentials, the client would ask a cloud's metadata address for some.
    let credential = |name| {
        env::var(name).ok().with_context(|| format!("the S3 store needs {name} in the environment"))
    };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(&config.bucket)
        .with_region(config.region.as_deref().unwrap_or("us-east-1").trim())
        .with_access_key_id(credential("AWS_ACCESS_KEY_ID")?)
        .with_secret_access_key(credential("AWS_SECRET_ACCESS_KEY")?)
        // Some stores lack the bulk call.
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() });
    if let Ok(token) = env::var("AWS_SESSION_TOKEN") {
        builder = builder.with_token(token);
    }
    if let Some(endpoint) = config.endpoint.as_deref().map(str::trim) {
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        let url = format!("{scheme}{}", endpoint.trim_end_matches('/'));
        url.parse::<ureq::http::Uri>().context("the S3 store's `endpoint` is not a URL")?;
        builder = builder.with_endpoint(url).with_allow_http(true);
    }
    let bucket = builder.build().context("cannot set up the S3 store")?;
    Ok(Arc::new(PrefixStore::new(bucket, config.prefix.as_deref().unwrap_or_default().trim())))
}
