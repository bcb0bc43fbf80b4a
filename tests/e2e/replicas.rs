//! The client before several replicas: whom it trusts, and what it tries again.

mod cluster;

use std::{fs, sync::Arc};

use anchorite_client::{Call, Client, Error, Lease, Options, VerifiedBoot};
use anchorite_protocol::ATTEST_PATH;
use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::Value;
use tokio::task::spawn_blocking;

use crate::support::{
    CHAT, Rig, anchorite,
    balancer::Balancer,
    choices, endless, eventually, prompt,
    proxy::RunningProxy,
    stand_in::{HangUp, OTHER_IMAGE, StandIn},
    stream, text,
};

const SECRET: &str = "the merger closes on Friday";

fn two_replicas(settings: &str) -> [Rig; 2] {
    let first = Rig::new(settings);
    let mut second = first.replica();
    second.start();
    [first, second]
}

fn client_of(balancer: &Balancer, rig: &Rig) -> Arc<Client> {
    Client::new(balancer.endpoint.clone(), rig.keys(0), rig.policy(), Options::default())
}

/// A good reply, and the boot that the client verified for it.
async fn answered(client: &Arc<Client>, request: &Value) -> (Value, Arc<VerifiedBoot>) {
    let response = client.send(&Call::post(CHAT, request)).await.unwrap();
    let (mut head, body) = Error::unless_success(response).await.unwrap().into_parts();
    let reply = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
    (reply, head.extensions.remove().unwrap())
}

async fn is_boot_of(rig: &Rig, boot: &VerifiedBoot) -> bool {
    rig.attested(0).await.unwrap().boot().claims().boot_ca == boot.claims().boot_ca
}

async fn holds_the_key(rig: &Rig) -> bool {
    rig.attested(0).await.unwrap().key_status(&rig.keys(0)).await.unwrap().leased
}

#[tokio::test]
async fn each_replica_is_attested_once_and_lent_the_key() {
    let replicas = two_replicas("");
    let balancer = Balancer::start([0; 2]).await;
    let (client, mut boots) = (client_of(&balancer, &replicas[0]), Vec::new());
    for replica in [&replicas[0], &replicas[1], &replicas[0], &replicas[1]] {
        balancer.steer([replica.port; 2]);
        let boot = client.verify().await.unwrap();
        assert!(is_boot_of(replica, &boot).await && holds_the_key(replica).await);
        boots.push(boot);
    }
    assert!(Arc::ptr_eq(&boots[0], &boots[2]) && Arc::ptr_eq(&boots[1], &boots[3]));
}

#[tokio::test]
async fn a_dead_replica_fails_its_stream_and_the_next_request_goes_to_another() {
    let [mut first, mut second] = two_replicas("");
    let balancer = Balancer::start([first.port, second.port]).await;
    let client = client_of(&balancer, &first);
    let doomed = stream(&client, &endless()).await;
    let (before, boot) = answered(&client, &prompt("hi", 4)).await;
    assert!(is_boot_of(&first, &boot).await && !holds_the_key(&second).await);

    first.stop(Signal::KILL).await;
    assert!(choices(doomed).await.is_err());
    let (after, boot) = answered(&client, &prompt("hi", 4)).await;
    assert!(is_boot_of(&second, &boot).await && after["choices"] == before["choices"]);

    second.stop(Signal::KILL).await;
    let error = client.send(&Call::post(CHAT, &prompt("hi", 4))).await.unwrap_err();
    assert!(matches!(error, Error::Connect { .. }), "{error}");
}

#[tokio::test]
async fn a_request_is_sent_again_only_if_its_body_never_left() {
    let rig = Rig::new("");
    for (when, is_retried) in [(HangUp::BeforeTheBody, true), (HangUp::AfterTheBody, false)] {
        let flaky = StandIn::impostor(&rig, rig.keys(0).tenant_id(), |_| ()).await;
        let balancer = Balancer::start([flaky.port, rig.port]).await;
        // First on a new connection, and then on one that was kept.
        for is_kept in [false, true] {
            let client = client_of(&balancer, &rig);
            if is_kept {
                client.verify().await.unwrap();
            }
            flaky.hang_up(when);
            let outcome = client.send(&Call::post(CHAT, &prompt(SECRET, 1))).await;
            match outcome {
                Ok(response) => assert!(is_retried && response.status() == 200),
                Err(error) => assert!(!is_retried && matches!(error, Error::Interrupted(_))),
            }
        }
        assert_eq!(flaky.heard().matches(SECRET).count(), if is_retried { 0 } else { 2 });
    }
}

#[tokio::test]
async fn a_request_that_queued_in_a_stopping_replica_moves_to_another() {
    // It waits behind its own tenant's request, and then for a neighbour's engine.
    for (limit, busy_tenant) in [("quota.concurrent_requests = 1", 0), ("max_engines = 1", 1)] {
        let [mut first, second] = two_replicas(&format!("{limit}\ntimers.drain = '10m'"));
        let balancer = Balancer::start([first.port, second.port]).await;
        let client = client_of(&balancer, &first);
        let running = stream(&first.client(busy_tenant), &endless()).await;
        let queued = tokio::spawn(async move { answered(&client, &prompt("hi", 1)).await.1 });
        eventually("it queues", async || (first.status(0)["queued"] == 1).then_some(())).await;
        tokio::join!(first.stop(Signal::TERM), async {
            assert!(is_boot_of(&second, &queued.await.unwrap()).await);
            drop(running);
        });
    }
}

#[tokio::test]
async fn affinity_does_not_pin_a_tenant_to_an_untrusted_replica() {
    let rig = Rig::new("");
    let untrusted = StandIn::of_another_image(&rig, 0).await;
    let balancer = Balancer::start([untrusted.port, rig.port]).await;
    let target = format!("{} --key 0.key --policy policy.toml", balancer.endpoint);
    let proxy = RunningProxy::start(&rig, &target).await;
    assert_eq!(proxy.post(CHAT, &prompt(SECRET, 1)).send().await.unwrap().status(), 200);
    assert!(untrusted.heard().lines().all(|line| line.contains(ATTEST_PATH)));
    assert_eq!(untrusted.secrets_heard(&rig.keys(0), SECRET), [false; 3]);
    let log = fs::read_to_string(rig.path("proxy.log")).unwrap();
    assert!(log.contains("passed over") && log.contains(&OTHER_IMAGE.to_string()), "{log}");

    balancer.steer([untrusted.port; 2]);
    let outcome = client_of(&balancer, &rig).send(&Call::post(CHAT, &prompt(SECRET, 1))).await;
    assert!(matches!(outcome, Err(Error::Refused(_))));
}

#[tokio::test]
async fn forget_and_rotate_reach_every_replica_or_say_that_they_did_not() {
    let mut replicas = two_replicas("");
    let balancer = Balancer::start([replicas[0].port, replicas[1].port]).await;
    let folder = replicas[0].folder.path().to_owned();
    let key = async |verb: &str| {
        let arguments =
            format!("key {verb} {} --key 0.key --policy policy.toml", balancer.endpoint);
        let folder = folder.clone();
        spawn_blocking(move || anchorite(&folder, &arguments)).await.unwrap()
    };
    for (verb, expected) in
        [("status", [true, true]), ("forget", [false, false]), ("rotate", [true, false])]
    {
        for replica in &replicas {
            let mut cell = replica.attested(0).await.unwrap();
            cell.lend_key(&replica.keys(0), Lease::default()).await.unwrap();
        }
        assert!(key(verb).await.status.success());
        assert_eq!(
            [holds_the_key(&replicas[0]).await, holds_the_key(&replicas[1]).await],
            expected
        );
    }

    replicas[1].stop(Signal::KILL).await;
    let output = key("forget").await;
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("may still hold"));
    assert!(!holds_the_key(&replicas[0]).await);
}

#[tokio::test]
async fn forget_fails_and_rotate_warns_if_a_replica_is_refused_or_has_suspended_the_tenant() {
    let [rig, mut suspending] = two_replicas("");
    suspending.plan.tenants[0] = Some("suspended = true");
    suspending.reload().await;
    let untrusted = StandIn::of_another_image(&rig, 0).await;
    for (port, why) in [(untrusted.port, "untrusted measurement"), (suspending.port, "suspended")] {
        for ports in [[rig.port, port], [port, rig.port]] {
            let balancer = Balancer::start(ports).await;
            for (verb, status, is_lent) in [("rotate", 0, true), ("forget", 1, false)] {
                let (folder, url) = (rig.folder.path().to_owned(), &balancer.endpoint);
                let arguments = format!("key {verb} {url} --key 0.key --policy policy.toml");
                let output = spawn_blocking(move || anchorite(&folder, &arguments)).await.unwrap();
                let log = text(&output.stderr);
                assert!(output.status.code() == Some(status) && log.contains(why), "{log}");
                assert_eq!(log.matches("passed over").count(), 1, "{log}");
                assert!(!text(&output.stdout).contains("wiped"));
                assert_eq!(holds_the_key(&rig).await, is_lent);
            }
        }
    }
}

#[tokio::test]
async fn a_probe_needs_no_key_and_passes_only_while_the_proxy_serves() {
    let rig = Rig::new("");
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    let probe = format!("proxy --probe --listen {}", proxy.address);
    assert!(anchorite(rig.folder.path(), &probe).status.success());
    drop(proxy);
    assert_eq!(anchorite(rig.folder.path(), &probe).status.code(), Some(1));
    assert_eq!(anchorite(rig.folder.path(), "proxy").status.code(), Some(2));
}
