//! More tenants than the device has room for.

use std::sync::Arc;

use anchorite_client::Client;
use tokio::task::JoinHandle;

use crate::{
    machine::{GIB, GPU, Machine, status},
    support::{Rig, ask, endless, eventually, processes, prompt, stream, until},
};

/// Returns once the tenant has been seen in the queue, without an engine.
pub async fn queue(rig: &Rig, tenant: usize) -> JoinHandle<()> {
    let client: Arc<Client> = rig.client(tenant);
    let request = tokio::spawn(async move { drop(ask(&client, &prompt("my turn", 1)).await) });
    for _ in 0..2 {
        // Two reports in a row show more than an engine that is just starting.
        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        until("it waits", || rig.status(tenant)["engine"] == "waiting").await;
    }
    assert!(!request.is_finished() && rig.process("engine", Some(tenant)).is_none());
    request
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn the_pool_shrinks_to_the_memory_and_a_third_tenant_waits_for_a_lease() {
    // The emulator would refuse a third engine beside the probe, and so fail a request that did not wait.
    let emulator = &format!("device {GPU} {}\ncontexts 3", 3 * GIB);
    // One core would have made engines on the CPU take turns.
    let settings = "threads = 1\ntimers.engine_lease = '1h'";
    let rig = Machine { settings, tenants: &[""; 3], emulator, ..Machine::default() }.start();
    assert_eq!(status(&rig)["engines"]["size"], 2);

    let first = stream(&rig.client(0), &endless()).await;
    let mut second = stream(&rig.client(1), &endless()).await;
    let third = queue(&rig, 2).await;
    drop(first);
    third.await.unwrap();
    assert!(second.next().await.unwrap().is_some() && !rig.log().contains("engine of tenant"));
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn a_large_quota_and_the_pooled_engine_wait_for_memory_though_a_lease_is_free() {
    let emulator = &format!("device {GPU} {}", 5 * GIB / 2 - (200 << 20));
    let tenants = &["quota.kv_memory = '256MiB'", "", "isolation = 'pooled'\nwipe_delay = '1m'"];
    let settings = "max_pooled = 2\ntimers.engine_lease = '1h'";
    let rig = Machine { settings, tenants, emulator, ..Machine::default() }.start();
    rig.accept_pooled();
    assert_eq!(status(&rig)["engines"]["size"], 2);

    let large = stream(&rig.client(0), &endless()).await;
    let small = queue(&rig, 1).await;
    let pooled = queue(&rig, 2).await;
    drop((small.abort(), large));
    pooled.await.unwrap();
    // The idle pooled engine gives way in its turn.
    ask(&rig.client(0), &prompt("again", 1)).await;
    assert!(rig.process("engine", None).is_none());
}

#[test]
#[ignore = "needs the emulator"]
fn contexts_stay_within_the_cap_and_a_tenant_that_can_never_fit_is_refused() {
    let size = |settings| {
        status(&Machine { settings, ..Machine::default() }.start())["engines"]["size"].clone()
    };
    assert_eq!(size(""), 8);
    assert_eq!(size("max_engines = 40"), 17);
    assert_eq!(size("max_engines = 40\ngpu.weights = 'shared'"), 17);
    Machine { tenants: &["quota.kv_memory = '80GiB'"], ..Machine::default() }
        .assert_no_boot("tenant `t0` is refused: its engine would not fit");
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn a_spare_is_taken_by_a_tenant_of_its_size_and_gives_way_to_one_of_another() {
    // Room for one engine.
    let emulator = &format!("device {GPU} {}\ncontexts 2", 2 * GIB);
    let rig =
        Machine { tenants: &["", "quota.kv_memory = '256MiB'"], emulator, ..Machine::default() }
            .start();
    let spare = eventually("a spare starts", async || rig.process("engine spare", None)).await;
    let first = stream(&rig.client(0), &endless()).await;
    assert_eq!(rig.process("engine", Some(0)), Some(spare));
    drop(first);
    let spare = eventually("the next starts", async || rig.process("engine spare", None)).await;
    let _second = stream(&rig.client(1), &endless()).await;
    assert!(
        rig.process("engine", Some(1)).is_some_and(|it| it != spare) && !processes::is_alive(spare)
    );
}
