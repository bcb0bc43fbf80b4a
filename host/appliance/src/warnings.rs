//! Logs what is likely to be a mistake in a set-up that must still start.

use std::path::Path;

use rustix::process::{self, Resource, Rlimit};

use crate::{
    config::{Config, MIN_MEMORY},
    log::Code,
};

/// The router holds up to 512 connections that have not yet said whom they are for, and the
/// supervisor keeps some spare.
const BASE_DESCRIPTORS: u64 = 576;
/// What the supervisor holds for a tenant with a cell and an engine.
const TENANT_DESCRIPTORS: u64 = 8;

pub fn shared_files(config: &Config, path: &Path) {
    for other in config.neighbours(path) {
        for (shared, key) in [(other.store, "store.folder"), (other.usage_log, "usage_log")] {
            let Some(shared) = shared else { continue };
            Code::FilesShared.log(format_args!(
                "{} also uses {}; give one of the two configs its own `{key}`, or name it in both \
                 to share it",
                other.path.display(),
                shared.display()
            ));
        }
    }
}

pub fn small_quotas(config: &Config) {
    for tenant in &config.tenants {
        let quota = tenant.entry(&config.quota).quota;
        for (key, bytes) in
            [("kv_memory", Some(quota.kv_bytes)), ("engine_memory", quota.engine_bytes)]
        {
            if let Some(bytes @ ..MIN_MEMORY) = bytes {
                Code::QuotaTooSmall.log_for(
                    Some(&tenant.name),
                    format_args!(
                        "tenant `{}` has a `{key}` of {bytes} bytes, too little for a request; \
                         write a size with its unit, such as 1GiB",
                        tenant.name
                    ),
                );
            }
        }
    }
}

/// Raises this process's soft limit on descriptors, and returns the hard one.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    maximum.unwrap_or(u64::MAX)
}

/// For a guest that runs as processes here, and so inherits the limit.
pub fn few_descriptors(config: &Config, limit: u64) {
    let roster = config.roster();
    let connections = roster.iter().map(|tenant| u64::from(tenant.quota.connections)).max();
    let needed =
        BASE_DESCRIPTORS + connections.unwrap_or(0).max(TENANT_DESCRIPTORS * roster.len() as u64);
    if limit < needed {
        Code::DescriptorLimitLow.log(format_args!(
            "the hard limit on open files is {limit}, and these tenants can need {needed}; raise it \
             (`ulimit -Hn`, or LimitNOFILE under systemd)"
        ));
    }
}
