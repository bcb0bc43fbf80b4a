//! One appliance over three boots. A boot is dear, so each serves several checks.

use std::fs;

use anchorite_client::{Error, TenantKeys};
use anchorite_loader::testing::{random_model, tiny_config};
use anchorite_protocol::SandboxLayer::{Cgroup, Landlock, Namespaces, NoDumps, Seccomp, Uid};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    machine::{AML_RAN, INJECT_TABLE, change, claims, console, prepare, write_hostile_table},
    support::{
        Plan, Rig, anchorite, ask, cached, call, choices, prompt, stream, text, until,
        use_other_routes, with,
    },
};

const SECRET: &str = "the merger closes on Friday, and nobody else may know of it before then";
const SMALL_ENGINE: &str = "quota.engine_memory = '4MiB'";

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn tenants_are_served_kept_apart_and_remembered_across_a_reboot() {
    let tenants = vec![Some(""), Some(""), None, Some(SMALL_ENGINE)];
    let mut rig = prepare("simulated", INJECT_TABLE, Plan { tenants, ..Plan::default() });
    widen_the_model(&rig);
    rig.add_encoders();
    write_hostile_table(&rig);
    rig.start();
    let first_answer = two_tenants_verify_and_chat(&rig).await;
    use_other_routes(&rig.client(1), "high water").await;
    the_measurement_is_the_one_that_a_tenant_computes(&rig);
    tenants_are_added_without_a_reboot(&mut rig).await;
    an_engine_past_its_memory_limit_dies_alone(&rig).await;
    a_stop_lets_a_running_request_finish(&mut rig).await;
    the_console_has_nothing_from_the_time_of_serving(&rig);

    rig.start();
    tokio::join!(claims(&rig, 0), claims(&rig, 1));
    let again = ask(&rig.client(0), &prompt(SECRET, 4)).await;
    assert!(cached(&first_answer) == 0 && cached(&again) >= 64, "{again}");
    assert_eq!(again["choices"][0]["message"], first_answer["choices"][0]["message"]);
    assert_eq!(cached(&ask(&rig.client(1), &prompt(SECRET, 1)).await), 0);
    // This waits for QEMU to end too.
    rig.stop(Signal::KILL).await;

    a_changed_model_byte_is_refused(&mut rig).await;
}

/// Gives each token 4 KiB of KV, so that an engine can outgrow its limit in a few seconds.
fn widen_the_model(rig: &Rig) {
    let wide = json!({"hidden_size": 32, "head_dim": 128, "num_key_value_heads": 4});
    for (name, bytes) in random_model(&with(tiny_config(), wide), 1, "BF16", 1) {
        fs::write(rig.path("tiny").join(name), bytes).unwrap();
    }
}

async fn two_tenants_verify_and_chat(rig: &Rig) -> Value {
    for tenant in [0, 1] {
        let claims = claims(rig, tenant).await;
        assert_eq!(claims.tenant, rig.keys(tenant).tenant_id());
        for layer in [Seccomp, Landlock, NoDumps, Uid, Namespaces, Cgroup] {
            assert!(claims.sandbox.contains(&layer), "{layer}");
        }
    }
    let (clients, requests) =
        ([0, 1].map(|n| rig.client(n)), [SECRET, "hello"].map(|it| prompt(it, 4)));
    let (first, second) =
        tokio::join!(ask(&clients[0], &requests[0]), ask(&clients[1], &requests[1]));
    assert_eq!([&first, &second].map(|reply| &reply["usage"]["completion_tokens"]), [4, 4]);
    first
}

fn the_measurement_is_the_one_that_a_tenant_computes(rig: &Rig) {
    let measured =
        anchorite(rig.folder.path(), "image measure image --vcpus 2 --vcpu-type EPYC-v4 --json");
    let measured: Value = serde_json::from_slice(&measured.stdout).unwrap();
    assert_eq!(measured["snp_measurement"].as_str().unwrap(), rig.ready["measurement"]);
}

async fn tenants_are_added_without_a_reboot(rig: &mut Rig) {
    let boot = claims(rig, 0).await.boot_ca;
    assert!(rig.attested(2).await.is_err());
    rig.plan.tenants[2] = Some("");
    rig.reload().await;
    assert_eq!(claims(rig, 2).await.boot_ca, boot);
    ask(&rig.client(2), &prompt("hello", 1)).await;

    let keys = TenantKeys::generate();
    fs::write(rig.path("4.key"), &*keys.expose_file()).unwrap();
    let add = format!("tenant add late {} --config anchorite.toml", keys.public_key());
    let added = anchorite(rig.folder.path(), &add);
    assert!(added.status.success(), "{}", text(&added.stderr));
    assert_eq!(claims(rig, 4).await.boot_ca, boot);
}

async fn an_engine_past_its_memory_limit_dies_alone(rig: &Rig) {
    let (modest, greedy) =
        (prompt("hi", 1), with(prompt("grow", 80), json!({"n": 16, "temperature": 1})));
    claims(rig, 3).await;
    let (limited, neighbour) = (rig.client(3), rig.client(1));
    ask(&limited, &modest).await;
    // The control: the neighbour, who has no such limit, makes the same request meanwhile.
    let ((status, reply), _) = tokio::join!(call(&limited, &greedy), ask(&neighbour, &greedy));
    assert!(status >= 500, "{status} {}", reply["error"]);
    until("the fault is logged", || {
        rig.log().contains("the engine of tenant t3 ended unexpectedly")
    })
    .await;
    assert_eq!(rig.log().matches("ended unexpectedly").count(), 1, "{}", rig.log());
    ask(&limited, &modest).await;
}

async fn a_stop_lets_a_running_request_finish(rig: &mut Rig) {
    let events = stream(&rig.client(1), &prompt("go on", 100)).await;
    let (chunks, ()) = tokio::join!(choices(events), rig.stop(Signal::TERM));
    assert!(chunks.unwrap().iter().any(|chunk| chunk[0]["finish_reason"] == "length"));
}

/// The kernel would have reported the engine that it killed.
fn the_console_has_nothing_from_the_time_of_serving(rig: &Rig) {
    let console = console(rig);
    let (_, since) = console.split_once("anchorite-init: starting the supervisor").unwrap();
    assert_eq!(since.trim(), "anchorite-init: it stopped in order");
    assert!(!console.contains(AML_RAN), "{console}");
}

async fn a_changed_model_byte_is_refused(rig: &mut Rig) {
    let (policy, digest) =
        (fs::read(rig.path("policy.toml")).unwrap(), rig.ready["model_digest"].clone());
    let computed = anchorite(rig.folder.path(), "digest tiny");
    assert_eq!(text(&computed.stdout).trim(), digest);
    change(rig, "tiny/model.safetensors", |weights| *weights.iter_mut().nth_back(1).unwrap() ^= 1);
    rig.start();
    assert_ne!(claims(rig, 0).await.model.digest.to_string(), digest);
    fs::write(rig.path("policy.toml"), policy).unwrap();
    let refusal = rig.attested(0).await.err().unwrap();
    assert!(
        matches!(refusal, Error::Refused(_)) && refusal.to_string().contains("model"),
        "{refusal}"
    );
}
