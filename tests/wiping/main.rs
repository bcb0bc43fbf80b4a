//! Plaintext and keys are only where they belong, and gone when they should be.
//!
//! The appliance's processes refuse debuggers, so reading them takes root, or owning their user
//! namespace. Without either, these tests count as ignored, or fail if `CI` is set.

mod search;
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
#[path = "../e2e/support/mod.rs"]
mod support;

use std::{
    collections::BTreeSet,
    env, fs,
    process::{Command, ExitCode},
    sync::Arc,
    time::Duration,
};

use anchorite_client::{Lease, Options};
use anchorite_protocol::Hex;
use http_body_util::BodyExt;
use libtest_mimic::{Arguments, Trial};
use object_store::ObjectStore;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    search::{MARKER, Needles, adapter_needles, needles, search},
    support::{
        Plan, Rig, ask, call,
        direct::Direct,
        endless, eventually, post, processes, prompt,
        store::{list, rig_and_store},
        stream, token_for, until, use_other_routes, with,
    },
};

fn main() -> ExitCode {
    let ignored = wrapper().is_none() && env::var_os("CI").is_none();
    macro_rules! trials {
        ($($test:ident,)+) => {vec![$(
            Trial::test(stringify!($test), || {
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on($test());
                Ok(())
            })
            .with_ignored_flag(ignored),
        )+]};
    }
    let trials = trials![
        plaintext_is_only_in_its_tenants_processes_and_nowhere_after_the_wipe_delay,
        the_pooled_engine_wipes_a_tenant_that_leaves_while_it_serves_another,
        control_with_a_long_wipe_delay_the_plaintext_is_still_there,
        a_finished_request_is_wiped_while_another_user_streams_on,
        control_with_a_long_wipe_delay_a_busy_engine_keeps_it,
        the_other_routes_leave_nothing_after_the_wipe_delay,
        the_key_is_in_its_cell_alone_and_gone_when_the_lease_expires,
        an_adapter_is_only_in_its_tenants_processes_and_nowhere_after_the_wipe_delay,
        control_with_a_long_wipe_delay_the_adapter_is_still_there,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// What to run the appliance under, so that its memory can be read.
fn wrapper() -> Option<&'static [&'static str]> {
    const UNSHARE: [&str; 2] = ["unshare", "--map-root-user"];
    if rustix::process::geteuid().is_root() {
        return Some(&[]);
    }
    let probe = Command::new(UNSHARE[0]).args([UNSHARE[1], "true"]).output();
    probe.is_ok_and(|output| output.status.success()).then_some(&UNSHARE)
}

fn readable_rig(settings: &str, tenant: &'static str) -> (Rig, Arc<dyn ObjectStore>) {
    let wrapper =
        wrapper().expect("searching the appliance's memory needs root or user namespaces");
    rig_and_store(&format!("quota.kv_memory = '64MiB'\n{settings}"), |settings| {
        let tenants = vec![Some(tenant), Some("")];
        Rig::from(Plan { settings: settings.into(), tenants, wrapper, ..Plan::default() })
    })
}

/// Leaves the marker by every way in: whole, restored, refused, unauthenticated and malformed.
async fn plant(rig: &Rig, request: &Value) -> Needles {
    let client = rig.client(0);
    let letters = json!({"type": "string", "pattern": "^[a-z]{32}$"});
    let format = json!({"type": "json_schema", "json_schema": {"name": "r", "description": MARKER, "schema": letters}});
    let fields = json!({"response_format": format, "temperature": 2, "max_tokens": 64, "ignore_eos": false, "stop": [MARKER]});
    let reply = ask(&client, &with(request.clone(), fields)).await;
    let reply = reply["choices"][0]["message"]["content"]
        .as_str()
        .unwrap()
        .trim()
        .trim_matches('"')
        .to_owned();
    assert_eq!(call(&client, &with(request.clone(), json!({"temperature": MARKER}))).await.0, 400);
    assert_eq!(Direct::to(rig, 0).await.chat("no token", request).await.status, 401);
    ask(&client, request).await;
    [needles(rig, request), vec![("reply", reply.into())]].concat()
}

async fn plaintext_is_only_in_its_tenants_processes_and_nowhere_after_the_wipe_delay() {
    let (rig, store) = readable_rig("timers.cell_idle = '10m'\ntimers.hang = '10m'", "");
    let request = prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4);
    let needles = needles(&rig, &request);
    ask(&rig.client(1), &prompt("a neighbour", 4)).await;

    // A cell keeps no prompt as text, but it keeps stop strings.
    let long = json!({"max_tokens": 3500, "n": 8, "stop": [MARKER]});
    let running = stream(&rig.client(0), &with(request.clone(), long)).await;
    let frozen = ["cell", "engine"].map(|role| rig.process(role, Some(0)).unwrap());
    tokio::time::sleep(Duration::from_millis(300)).await;
    frozen.iter().for_each(|&pid| processes::send(pid, Signal::STOP));
    let during = search(&rig, &store, &needles).await;
    frozen.iter().for_each(|&pid| processes::send(pid, Signal::CONT));
    assert!(
        ["text in its cell", "tokens in its engine", "kv in its engine"]
            .iter()
            .all(|place| during.contains(*place)),
        "{during:?}"
    );
    assert!(
        during.iter().all(|place| place.contains(" in its ") && place != "text in its engine"),
        "{during:?}"
    );

    drop(running);
    until("the engine ends", || rig.process("engine", Some(0)).is_none()).await;
    let needles = plant(&rig, &request).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(search(&rig, &store, &needles).await, BTreeSet::new());
    assert_eq!(rig.process("cell", Some(0)), Some(frozen[0]), "the cell was wiped, not replaced");
    assert!(!list(&store).await.is_empty());
}

async fn the_pooled_engine_wipes_a_tenant_that_leaves_while_it_serves_another() {
    let (mut rig, store) = readable_rig("max_pooled = 2", "");
    rig.plan.tenants =
        vec![Some("isolation = 'pooled'"), Some("isolation = 'pooled'\nwipe_delay = '10m'")];
    rig.restart().await;
    rig.accept_pooled();
    ask(&rig.client(1), &prompt("a neighbour", 4)).await;
    let (engine, request) =
        (rig.process("engine", None), prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4));
    let needles = plant(&rig, &request).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(search(&rig, &store, &needles).await, BTreeSet::new());
    assert!(engine.is_some() && engine == rig.process("engine", None));

    ask(&rig.client(1), &request).await;
    assert!(search(&rig, &store, &needles).await.contains("kv in anchorite engine"), "the control");
}

async fn control_with_a_long_wipe_delay_the_plaintext_is_still_there() {
    let (rig, store) = readable_rig("", "wipe_delay = '10m'");
    let needles = plant(&rig, &prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4)).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(search(&rig, &store, &needles).await.contains("kv in its engine"));
}

/// Where the marker is two seconds after its requests, with another user's streams running on. One
/// of those takes over the connection that a marked request came by.
async fn left_in_a_busy_tenant(tenant: &'static str) -> BTreeSet<String> {
    let (rig, store) = readable_rig("", tenant);
    let request = prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4);
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let (ann, bob) = (token_for(&keys, "ann"), token_for(&keys, "bob"));
    let follow = |reply: hyper::Response<hyper::body::Incoming>| {
        assert_eq!(reply.status(), 200);
        let mut body = reply.into_body();
        tokio::spawn(async move { while let Some(Ok(_)) = body.frame().await {} })
    };
    let busy = with(endless(), json!({"n": 24}));
    let first = follow(cell.connect().await.chat(&ann, &busy).await);
    let engine = rig.process("engine", Some(0));

    let needles = plant(&rig, &request).await;
    let mut shared = cell.connect().await;
    // Longer than the request after it, which would otherwise write over the marker.
    let padded = with(json!({"user": "x".repeat(100), "stop": ["y".repeat(900)]}), request);
    let reply = shared.chat(&bob, &padded).await;
    assert_eq!(reply.status(), 200);
    reply.into_body().collect().await.unwrap();
    let second = follow(shared.chat(&ann, &busy).await);

    tokio::time::sleep(Duration::from_secs(2)).await;
    let found = search(&rig, &store, &needles).await;
    assert!(!first.is_finished() && !second.is_finished(), "the streams go on");
    assert!(engine.is_some() && engine == rig.process("engine", Some(0)));
    found
}

async fn a_finished_request_is_wiped_while_another_user_streams_on() {
    assert_eq!(left_in_a_busy_tenant("").await, BTreeSet::new());
}

async fn control_with_a_long_wipe_delay_a_busy_engine_keeps_it() {
    assert!(left_in_a_busy_tenant("wipe_delay = '10m'").await.contains("kv in its engine"));
}

async fn the_other_routes_leave_nothing_after_the_wipe_delay() {
    let (mut rig, store) = readable_rig("timers.cell_idle = '10m'\ntimers.hang = '10m'", "");
    rig.add_encoders();
    rig.restart().await;
    let (client, mut needles) = (rig.client(0), needles(&rig, &prompt(&MARKER.repeat(2), 4)));
    let embed =
        |count| json!({"model": "embedder", "input": vec![MARKER; count], "normalize": false});
    let vector = post(&client, "/v1/embeddings", &embed(1)).await.1["data"][0]["embedding"].take();
    let vector: Vec<f32> = serde_json::from_value(vector).unwrap();
    needles.push(("vector", vector[..8].iter().flat_map(|value| value.to_le_bytes()).collect()));

    // The control: while batches are under way, the search finds them.
    let (busy, batch) = (client.clone(), embed(2048));
    let batches = tokio::spawn(async move {
        loop {
            post(&busy, "/v1/embeddings", &batch).await;
        }
    });
    let mut during = BTreeSet::new();
    eventually("the search finds a batch", async || {
        during.extend(search(&rig, &store, &needles).await);
        ["tokens in its engine", "vector in its cell"]
            .iter()
            .all(|place| during.contains(*place))
            .then_some(())
    })
    .await;
    assert!(during.iter().all(|place| place.contains(" in its ")), "{during:?}");
    batches.abort();

    use_other_routes(&client, MARKER).await;
    let cell = rig.process("cell", Some(0));
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(search(&rig, &store, &needles).await, BTreeSet::new());
    assert_eq!(rig.process("cell", Some(0)), cell, "the cell was wiped, not replaced");
}

async fn the_key_is_in_its_cell_alone_and_gone_when_the_lease_expires() {
    let (rig, store) = readable_rig("timers.cell_idle = '10m'", "");
    let key = *rig.keys(0).kv_key().expose();
    let needles = vec![("key", key.into()), ("key", Hex(key).to_string().into())];
    let lend = async |seconds| {
        let lease = Lease { ttl: Duration::from_secs(seconds), host_storage: true };
        ask(&rig.client_with(0, Options { lease, ..Options::default() }), &prompt(MARKER, 40))
            .await;
    };
    lend(600).await;
    assert_eq!(search(&rig, &store, &needles).await, ["key in its cell".into()].into());
    let status =
        fs::read_to_string(format!("/proc/{}/status", rig.process("cell", Some(0)).unwrap()))
            .unwrap();
    assert!(
        status.lines().any(|line| line.starts_with("VmLck:") && line.ends_with(" 4 kB")),
        "{status}"
    );

    lend(2).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(search(&rig, &store, &needles).await, BTreeSet::new());
}

/// Where an adapter is while it runs, and two seconds after it was last sent, restored or refused.
/// The tenant's engine stays busy with the base model throughout.
async fn places_of_an_adapter(tenant: &'static str) -> [BTreeSet<String>; 2] {
    let (rig, store) = readable_rig("timers.cell_idle = '10m'\ntimers.hang = '10m'", tenant);
    let needles = adapter_needles(&rig);
    let client = rig.client_with_adapters(0, &["tuned", "damaged"]);
    ask(&rig.client(1), &prompt("a neighbour", 4)).await;
    let mut busy = stream(&client, &with(endless(), json!({"n": 24}))).await;
    let busy = tokio::spawn(async move { while let Ok(Some(_)) = busy.next().await {} });
    let engine = rig.process("engine", Some(0));

    let running = stream(&client, &with(endless(), json!({"model": "tuned", "n": 1}))).await;
    let during = search(&rig, &store, &needles).await;
    drop(running);
    tokio::time::sleep(Duration::from_secs(2)).await;
    ask(&client, &with(prompt("again", 4), json!({"model": "tuned"}))).await;
    assert_eq!(call(&client, &with(prompt("never", 4), json!({"model": "damaged"}))).await.0, 400);
    tokio::time::sleep(Duration::from_secs(2)).await;
    let after = search(&rig, &store, &needles).await;
    assert!(!busy.is_finished() && engine.is_some() && engine == rig.process("engine", Some(0)));
    assert!(list(&store).await.iter().any(|object| object.size > 1 << 20), "it is stored");
    [during, after]
}

async fn an_adapter_is_only_in_its_tenants_processes_and_nowhere_after_the_wipe_delay() {
    let [during, after] = places_of_an_adapter("").await;
    assert!(during.iter().all(|place| place.contains(" in its ")), "{during:?}");
    assert!(during.contains("packed in its cell") && during.contains("packed in its engine"));
    assert_eq!(after, BTreeSet::new());
}

async fn control_with_a_long_wipe_delay_the_adapter_is_still_there() {
    let [_, after] = places_of_an_adapter("wipe_delay = '10m'").await;
    assert!(after.contains("packed in its cell") && after.contains("packed in its engine"));
}
