//! Searches the memory of every process of the appliance, and its store, for a tenant's plaintext.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::{fs::FileExt, net::UnixStream},
    process::Command,
    sync::Arc,
    time::Duration,
};

use anchorite_api::{Context, Exchange, Model, Route};
use anchorite_client::{Lease, Options};
use anchorite_engine::{Settings, Unpaced};
use anchorite_protocol::{Hex, Precision};
use anchorite_wire::{
    engine::{FromEngine, Job, ToEngine},
    frame,
};
use memchr::memmem;
use object_store::{ObjectStore, ObjectStoreExt};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    cache::{list, rig_and_store},
    support::{Plan, Rig, ask, call, direct::Direct, processes, prompt, stream, until, with},
};

const MARKER: &str = "qzv-marker-7f3a9c-the-heron-lands-at-dawn";

type Needles = Vec<(&'static str, Vec<u8>)>;

/// The appliance's processes refuse debuggers, so reading them takes root, or owning their user namespace.
fn readable_rig(settings: &str, tenant: &'static str) -> Option<(Rig, Arc<dyn ObjectStore>)> {
    let wrapper: &[&str] =
        if rustix::process::geteuid().is_root() { &[] } else { &["unshare", "--map-root-user"] };
    if !wrapper.is_empty()
        && !Command::new(wrapper[0])
            .args([wrapper[1], "true"])
            .status()
            .is_ok_and(|status| status.success())
    {
        anchorite_host::note!(
            "SKIPPED: searching the appliance's memory needs root or user namespaces"
        );
        return None;
    }
    let plan = |settings: &str| Plan {
        settings: settings.into(),
        tenants: vec![Some(tenant), Some("")],
        wrapper,
        ..Plan::default()
    };
    Some(rig_and_store(&format!("quota.kv_memory = '32MiB'\n{settings}"), |settings| {
        Rig::from(plan(settings))
    }))
}

/// The marker as text, as token ids in memory and on a link, and as KV from a bare engine.
fn needles(rig: &Rig, request: &Value) -> Needles {
    let mut archive = anchorite_loader::testing::archive_folder(rig.path("tiny")).unwrap();
    let allocate = |bytes| anchorite_sys::WritableMap::new("weights", bytes);
    let (weights, text) = anchorite_loader::load(&mut archive, Precision::Bf16, allocate).unwrap();
    let (model, context) = (
        Arc::new(Model::load("tiny", &text).unwrap()),
        Context { id: [0; 16], created: 0, seed: 0 },
    );
    let exchange = Exchange::begin(&model, Route::Chat, request.to_string().as_bytes(), context);
    let spec = exchange.ok().unwrap().take_jobs().remove(0);
    let tokens = spec.prompt[16..32].to_vec();

    let ((mut cell, far), weights) = (UnixStream::pair().unwrap(), &*weights);
    let settings = Settings { kv_bytes: 1 << 24, threads: 1, export_blocks: true };
    let block = std::thread::scope(|scope| {
        scope.spawn(|| anchorite_engine::serve(weights, settings, far, Unpaced(1)));
        frame::write(
            &mut cell,
            &ToEngine::Generate(Box::new(Job { id: 0, scope: [0; 32], spec })),
            &[],
        )
        .unwrap();
        loop {
            match frame::read(&mut cell).unwrap() {
                (FromEngine::Want { job, .. }, _) => {
                    frame::write(&mut cell, &ToEngine::RestoreEnded(job), &[]).unwrap()
                }
                (FromEngine::Export(key), block) if key.position == 1 => {
                    break (block, drop(cell)).0;
                }
                _ => {}
            }
        }
    });
    vec![
        ("text", MARKER[8..32].into()),
        ("tokens", tokens.iter().flat_map(|token| token.to_ne_bytes()).collect()),
        ("tokens", postcard::to_stdvec(&tokens).unwrap()[1..].into()),
        ("kv", block[block.len() - 32..].into()),
    ]
}

/// Where each needle is, as `"needle in role"`. A cell or engine of the first tenant is "its".
async fn search(rig: &Rig, store: &dyn ObjectStore, needles: &Needles) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut look = |place: &str, bytes: &[u8]| {
        let present = needles.iter().filter(|(_, needle)| memmem::find(bytes, needle).is_some());
        found.extend(present.map(|(name, _)| format!("{name} in {place}")));
    };
    let id = rig.keys(0).tenant_id().to_string();
    for process in processes::family(rig.pid()) {
        let place = match process.command.strip_suffix(&id) {
            Some(command) => format!("its {}", command.trim_start_matches("anchorite").trim()),
            None => process.command.clone(),
        };
        let opened = File::open(format!("/proc/{}/mem", process.pid));
        let (Ok(maps), Ok(memory)) =
            (fs::read_to_string(format!("/proc/{}/maps", process.pid)), opened)
        else {
            assert!(!processes::is_alive(process.pid), "cannot read {place}");
            continue;
        };
        for line in maps.lines().filter(|line| line.contains(" rw")) {
            let mut range = line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            let (start, end) = (range.next().unwrap(), range.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            let _ = memory.read_exact_at(&mut bytes, start);
            look(&place, &bytes);
        }
    }
    for object in list(store).await {
        look("the store", &store.get(&object.location).await.unwrap().bytes().await.unwrap());
    }
    look("the log", rig.log().as_bytes());
    found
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

#[tokio::test]
async fn plaintext_is_only_in_its_tenants_processes_and_nowhere_after_the_wipe_delay() {
    let Some((rig, store)) = readable_rig("timers.cell_idle = '10m'\ntimers.hang = '10m'", "")
    else {
        return;
    };
    let request = prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4);
    let needles = needles(&rig, &request);
    ask(&rig.client(1), &prompt("a neighbour", 4)).await;

    let running =
        stream(&rig.client(0), &with(request.clone(), json!({"max_tokens": 3500, "n": 8}))).await;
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

#[tokio::test]
async fn the_pooled_engine_wipes_a_tenant_that_leaves_while_it_serves_another() {
    let Some((mut rig, store)) = readable_rig("max_pooled = 2", "") else { return };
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

#[tokio::test]
async fn control_with_a_long_wipe_delay_the_plaintext_is_still_there() {
    let Some((rig, store)) = readable_rig("", "wipe_delay = '10m'") else { return };
    let needles = plant(&rig, &prompt(&format!("{MARKER} {}", "and so on ".repeat(20)), 4)).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(search(&rig, &store, &needles).await.contains("kv in its engine"));
}

#[tokio::test]
async fn the_key_is_in_its_cell_alone_and_gone_when_the_lease_expires() {
    let Some((rig, store)) = readable_rig("timers.cell_idle = '10m'", "") else { return };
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
