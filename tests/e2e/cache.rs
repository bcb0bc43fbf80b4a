//! Sealed KV: who can use it, how long it lasts, and what a hostile store can do to it.

use std::time::Duration;

use anchorite_client::{Client, Lease, Options};
use anchorite_protocol::KeyStatus;
use object_store::{ObjectMeta, ObjectStoreExt};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Rig, anchorite, ask, cached,
    direct::Direct,
    endless, eventually, processes, prompt,
    store::{list, rig_and_store},
    stream, text, token, until, with,
};

/// The tiny model has a token for each byte.
fn long(tokens: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(tokens as u64);
    prompt(&(0..tokens).map(|_| rng.lowercase()).collect::<String>(), 8)
}

fn mostly_cached(reply: &Value) -> bool {
    cached(reply) * 100 >= reply["usage"]["prompt_tokens"].as_u64().unwrap() * 95
}

async fn status(rig: &Rig) -> KeyStatus {
    rig.attested(0).await.unwrap().key_status(&rig.keys(0)).await.unwrap()
}

async fn engine_ends(rig: &Rig) {
    until("the engine ends", || rig.process("engine", Some(0)).is_none()).await;
}

#[tokio::test]
async fn the_cache_outlives_a_restart_for_its_own_tenant_user_and_key_alone() {
    let (mut rig, _) = rig_and_store("", Rig::new);
    let request = long(2000);
    let cold = ask(&rig.client(0), &request).await;
    assert_eq!(cached(&cold), 0);
    rig.restart().await;

    let lease = Lease { host_storage: true, ..Lease::default() };
    let other_user = rig.client_with(0, Options { user: "bob".into(), lease, clock: None });
    let salted = with(request.clone(), json!({"cache_salt": "project x"}));
    for (client, request) in
        [(&rig.client(1), &request), (&other_user, &request), (&rig.client(0), &salted)]
    {
        assert_eq!(cached(&ask(client, request).await), 0);
    }
    let warm = ask(&rig.client(0), &request).await;
    assert!(mostly_cached(&warm), "{}", warm["usage"]);
    assert_eq!(warm["choices"], cold["choices"]);

    let rotated = Client::new(
        rig.endpoint(),
        rig.keys(0).rotated(),
        rig.policy(),
        Options { lease, ..Options::default() },
    );
    assert_eq!(cached(&ask(&rotated, &request).await), 0);
}

#[tokio::test]
async fn without_host_storage_blocks_outlive_engine_and_cell_but_never_leave_the_guest() {
    let (mut rig, store) = rig_and_store("timers.cell_idle = '200ms'", Rig::new);
    let (client, request) = (rig.client_with(0, Options::default()), long(400));
    ask(&client, &request).await;
    until("the cell ends", || rig.process("cell", Some(0)).is_none()).await;
    assert!(mostly_cached(&ask(&client, &request).await));
    rig.restart().await;
    assert_eq!((cached(&ask(&client, &request).await), list(&store).await.len()), (0, 0));
}

#[tokio::test]
async fn with_no_key_lent_the_cache_dies_with_the_cell() {
    let (rig, store) = rig_and_store("timers.cell_idle = '4s'", Rig::new);
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    let ask =
        async || serde_json::from_str::<Value>(&cell.chat(&token, &long(400)).await.body).unwrap();
    ask().await;
    engine_ends(&rig).await;
    assert!(mostly_cached(&ask().await));
    until("the cell ends", || rig.process("cell", Some(0)).is_none()).await;
    assert_eq!((cached(&ask().await), list(&store).await.len()), (0, 0));
}

#[tokio::test]
async fn a_lease_expires_unless_its_client_is_at_work() {
    let rig = Rig::new("");
    let lease = Lease { ttl: Duration::from_secs(3), host_storage: false };
    let client = rig.client_with(
        0,
        Options { lease, clock: Some(Duration::from_millis(200)), ..Options::default() },
    );
    let mut slow = crate::support::stream(&client, &prompt("hi", 200)).await;
    for _ in 0..20 {
        slow.next().await.unwrap();
    }
    assert!(status(&rig).await.leased, "twenty ticks are longer than the lease");
    drop(slow);
    eventually("the lease expires", async || (!status(&rig).await.leased).then_some(())).await;
}

#[tokio::test]
async fn forget_deletes_a_tenants_blocks_and_rotate_keeps_its_id() {
    let (mut rig, store) = rig_and_store("", Rig::new);
    let request = long(400);
    for tenant in [0, 1] {
        ask(&rig.client(tenant), &request).await;
    }
    rig.restart().await;
    let run = |verb: &str| {
        let output = anchorite(rig.folder.path(), &format!("key {verb} {} --json", rig.target(0)));
        serde_json::from_slice::<KeyStatus>(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", text(&output.stderr)))
    };
    let both = list(&store).await.len();
    assert!(mostly_cached(&ask(&rig.client(0), &request).await) && run("status").leased);
    assert!(!run("forget").leased);
    assert_eq!(list(&store).await.len(), both / 2, "the other tenant's blocks stay");
    assert_eq!(cached(&ask(&rig.client(0), &request).await), 0);

    let before = rig.keys(0);
    assert!(run("rotate").leased);
    assert!(
        rig.keys(0).tenant_id() == before.tenant_id()
            && rig.keys(0).kv_key().expose() != before.kv_key().expose()
    );
    assert_eq!(cached(&ask(&rig.client(0), &request).await), 0);
}

#[tokio::test]
async fn tampering_with_the_store_never_changes_an_answer() {
    let (mut rig, store) = rig_and_store("", Rig::new);
    let (request, mut rng) = (long(300), fastrand::Rng::with_seed(7));
    let cold = ask(&rig.client(0), &request).await;
    let read = async |object: &ObjectMeta| {
        store.get(&object.location).await.unwrap().bytes().await.unwrap().to_vec()
    };
    for round in 0..12 {
        rig.stop(Signal::TERM).await;
        let objects = list(&store).await;
        // The last blocks are never asked for, so several are spoilt.
        let first = rng.usize(..objects.len());
        for index in [first, first + 1, first + 2].map(|index| index % objects.len()) {
            let (victim, mut bytes) = (&objects[index].location, read(&objects[index]).await);
            let at = rng.usize(..bytes.len().max(1));
            match round % 6 {
                0 if !bytes.is_empty() => bytes[at] ^= 1 << rng.u8(..8),
                1 => bytes.truncate(at.max(1)),
                2 => bytes = read(&objects[(index + 5) % objects.len()]).await,
                3 => bytes.extend([0; 16]),
                4 => rng.fill(&mut bytes),
                _ => {
                    store.delete(victim).await.unwrap();
                    continue;
                }
            }
            store.put(victim, bytes.into()).await.unwrap();
        }
        rig.start();
        let reply = ask(&rig.client(0), &request).await;
        assert_eq!(reply["choices"], cold["choices"], "round {round}");
        let counts = status(&rig).await.blocks;
        assert!(
            counts.missed > 0 && counts.rejected == u64::from(round % 6 != 5),
            "round {round}: {counts:?}"
        );
    }
    rig.restart().await;
    assert!(mostly_cached(&ask(&rig.client(0), &request).await), "the store has healed");
}

#[tokio::test]
async fn a_kill_in_the_middle_of_writes_never_changes_an_answer() {
    let (mut rig, store) = rig_and_store("", Rig::new);
    let mut rng = fastrand::Rng::with_seed(8);
    for round in 0..5 {
        let (request, before) = (long(1500 + round), list(&store).await.len());
        let cold = ask(&rig.client(0), &request).await;
        let written = before + rng.usize(1..40);
        while list(&store).await.len() < written {}
        rig.stop(Signal::KILL).await;
        rig.start();
        assert_eq!(ask(&rig.client(0), &request).await["choices"], cold["choices"]);
        assert_eq!(status(&rig).await.blocks.rejected, 0, "a write is whole or absent");
        rig.restart().await;
    }
}

#[tokio::test]
async fn the_store_stays_within_its_quota() {
    let (mut rig, store) = rig_and_store("quota.host_storage = '300KiB'", Rig::new);
    for tokens in [2000, 2001, 200] {
        ask(&rig.client(0), &long(tokens)).await;
        rig.restart().await;
        let used: u64 = list(&store).await.iter().map(|object| object.size).sum();
        assert!((200 << 10..=300 << 10).contains(&used), "{used}");
    }
    assert!(
        cached(&ask(&rig.client(0), &long(200)).await) > 150,
        "the newest blocks are the ones kept"
    );
}

#[tokio::test]
async fn a_broken_or_silent_store_only_loses_caching() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let silent =
        format!("[store.s3]\nbucket = 'b'\nendpoint = 'http://{}'", listener.local_addr().unwrap());
    let wrapper = &["env", "AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test"];
    let healthy = Rig::new("");
    let expected = ask(&healthy.client(0), &long(300)).await;
    for settings in ["store.folder = '0.key/not-a-folder'".into(), silent] {
        let rig = Rig::from(crate::support::Plan { settings, wrapper, ..Default::default() });
        assert_eq!(ask(&rig.client(0), &long(300)).await["choices"], expected["choices"]);
        assert_eq!(status(&rig).await.blocks.store_failures, 1);
        engine_ends(&rig).await;
        assert!(mostly_cached(&ask(&rig.client(0), &long(300)).await), "guest memory still serves");
    }
}

#[tokio::test]
async fn a_request_takes_the_spare_engine_and_no_engine_serves_twice() {
    let rig = Rig::new("");
    let mut earlier = Vec::new();
    for tenant in [0, 1, 0] {
        let spare = eventually("a spare starts", async || rig.process("engine spare", None)).await;
        assert!(!earlier.contains(&spare));
        let events = stream(&rig.client(tenant), &endless()).await;
        assert_eq!(rig.process("engine", Some(tenant)), Some(spare));
        drop(events);
        until("it ends", || !processes::is_alive(spare)).await;
        earlier.push(spare);
    }
    // One that has died costs only its start.
    let spare = eventually("a spare starts", async || rig.process("engine spare", None)).await;
    processes::send(spare, Signal::KILL);
    until("it is reaped", || !std::path::Path::new(&format!("/proc/{spare}")).exists()).await;
    ask(&rig.client(0), &prompt("hi", 1)).await;
    assert!(!rig.log().contains("engine of tenant"));
}
