//! Bounds the host's settings for this boot.

use std::{collections::HashSet, time::Duration};

use anchorite_wire::{
    gpu::Compute,
    host::{HOST_VERSION, ModelOffer, Setup},
    model::MAX_MODELS,
};
use anyhow::{Result, ensure};

/// The host is untrusted, so its settings are bounded here whatever it checked itself.
pub fn check(setup: &Setup) -> Result<()> {
    ensure!(
        setup.version == HOST_VERSION,
        "the host speaks version {}, not {HOST_VERSION}",
        setup.version
    );
    ensure!((1..=512).contains(&setup.threads), "`threads` must be from 1 to 512");
    ensure!(setup.max_engines > 0, "`max_engines` must be at least 1");
    ensure!((1..=256).contains(&setup.pooled_lanes), "`max_pooled` must be from 1 to 256");
    let in_host_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    let domain = setup.domain.as_deref().unwrap_or("localhost");
    ensure!(
        (1..=200).contains(&domain.len()) && domain.bytes().all(in_host_name),
        "`domain` is not a host name"
    );
    // The interval is not in the claims, so the host must not be able to put the check off.
    if let Compute::CudaShared(interval) = setup.compute {
        let allowed = Duration::from_millis(10)..=Duration::from_secs(600);
        ensure!(allowed.contains(&interval), "`gpu.check_interval` must be from 10ms to 10m");
    }
    let timers = setup.timers;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(86_400);
    let all = [
        timers.cell_idle,
        timers.hang,
        timers.engine_lease,
        timers.engine_grace,
        timers.max_backoff,
        timers.drain,
        timers.usage,
    ];
    ensure!(all.iter().all(|timer| allowed.contains(timer)), "each timer must be from 10ms to 24h");
    Ok(())
}

pub fn check_models(offers: &[ModelOffer]) -> Result<()> {
    const MAX_ALIASES: usize = 16;
    ensure!(
        (1..=MAX_MODELS).contains(&offers.len()),
        "there must be from 1 to {MAX_MODELS} models"
    );
    let mut names = HashSet::new();
    for ModelOffer { name, aliases, .. } in offers {
        ensure!(aliases.len() <= MAX_ALIASES, "a model may have at most {MAX_ALIASES} `aliases`");
        // Each streamed chunk carries the name. A long one would push long tokens into a second frame.
        for name in aliases.iter().chain([name]) {
            ensure!(
                (1..=120).contains(&name.len())
                    && !name.contains(|c: char| c.is_control() || "\"\\".contains(c)),
                "`model_name` must be 1 to 120 bytes of printable text, without `\"` or `\\`, and so must \
                 each `name` and alias of a model"
            );
            ensure!(names.insert(name), "two models answer to `{name}`; give each its own `name`");
        }
    }
    Ok(())
}
