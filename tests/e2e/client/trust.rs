//! What one attestation vouches for, and for how long.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anchorite_client::{Call, Client, Error, Options, Policy, Unverified};
use anchorite_protocol::{ATTEST_PATH, Hex, PROOF_HEADER, Proof, Purpose};
use anchorite_verify::{Attestation, Expected, Refusal};
use rustix::process::Signal;
use serde_json::json;

use super::{SECRET, key_status, other_models_policy, sample};
use crate::support::{
    CHAT, Plan, Rig, ask, balancer::Balancer, choices, direct::Direct, eventually, processes,
    prompt, stand_in::StandIn, stream, unix_now, until,
};

fn accepted(client: &Client) -> u64 {
    sample(&client.metrics(), r#"attestations_total{outcome="accepted"}"#)
}

#[tokio::test]
async fn a_key_that_was_not_attested_is_sent_nothing_although_the_verified_ca_issued_it() {
    let rig = Rig::new("");
    let cell = StandIn::impostor(&rig, rig.keys(0).tenant_id(), |_| ()).await;
    // The control holds the attested key, and is trusted with no evidence of its own.
    for is_control in [true, false] {
        let balancer = Balancer::start([cell.port; 2]).await;
        let (endpoint, policy) = (balancer.endpoint.clone(), rig.policy());
        let client = Client::new(endpoint, rig.keys(0), policy, Options::default());
        let boot = client.verify().await.unwrap();
        let thief = cell.thief(is_control, boot.attestation()).await;
        balancer.steer([thief.port; 2]);
        match client.verify().await {
            Ok(_) => drop(client.send(&Call::post(CHAT, &prompt(SECRET, 1))).await.unwrap()),
            Err(error) => assert!(error.is_distrust(), "{error}"),
        }
        assert_eq!(thief.secrets_heard(&rig.keys(0), SECRET), [is_control; 3]);
    }
}

#[tokio::test]
async fn a_new_cell_of_the_same_boot_is_attested_once_more() {
    let rig = Rig::new("");
    let client = rig.client(0);
    let old = client.verify().await.unwrap();
    let cell = rig.process("cell", Some(0)).unwrap();
    processes::send(cell, Signal::KILL);
    until("the cell ends", || !processes::is_alive(cell)).await;

    let new = client.verify().await.unwrap();
    assert!(Arc::ptr_eq(&new, &client.verify().await.unwrap()) && accepted(&client) == 2);
    assert_eq!(new.claims().boot_ca, old.claims().boot_ca);
    for (boot, resumes) in [(old, false), (new, true)] {
        let connection = Unverified::connect(&rig.endpoint(), rig.keys(0).tenant_id()).await;
        assert_eq!(connection.unwrap().resume(&boot).is_ok(), resumes);
    }
}

#[tokio::test]
async fn a_new_policy_binds_the_next_call_whatever_was_verified_open_or_refused() {
    let rig = Rig::new("");
    let (client, call) = (rig.client(0), Call::post(CHAT, &prompt(SECRET, 1)));
    let running = stream(&client, &prompt("hi", 8)).await;
    client.verify().await.unwrap();

    client.set_policy(Policy::from_file(other_models_policy(&rig).as_bytes()).unwrap());
    assert!(matches!(client.send(&call).await, Err(Error::Refused(_))));
    // The reply that was under way ends well, and its connection is not used again.
    choices(running).await.unwrap();
    assert!(matches!(client.send(&call).await, Err(Error::Refused(_))));

    client.set_policy(rig.policy());
    assert_eq!(client.send(&call).await.unwrap().status(), 200);
    assert!(key_status(&rig).await.leased);
}

#[tokio::test]
async fn with_max_age_zero_even_a_busy_connection_is_replaced() {
    let rig = Rig::from(Plan { tenants: vec![Some("wipe_delay = '1m'")], ..Plan::default() });
    rig.edit_policy("\nmax_age = ", "\nmax_age = 0 #");
    let (client, began) = (rig.client(0), Instant::now());
    eventually("it attests again", async || {
        ask(&client, &prompt("hi", 1)).await;
        (accepted(&client) > 1).then_some(())
    })
    .await;
    assert!(began.elapsed() >= Duration::from_secs(10), "until then, one connection served");
}

#[tokio::test]
async fn an_attestation_of_an_unknown_version_is_refused_and_not_asked_for_again() {
    let rig = Rig::new("");
    let newer =
        StandIn::start(rig.keys(0).tenant_id(), |_| ready(r#"{"version": 99}"#.into())).await;
    let client = Client::new(newer.endpoint.clone(), rig.keys(0), rig.policy(), Options::default());
    let error = client.send(&Call::post(CHAT, &prompt(SECRET, 1))).await.unwrap_err();
    let Error::Refused(why) = &error else { panic!("{error}") };
    assert!(
        matches!(why.refusals()[..], [Refusal::Version(_)]) && error.to_string().contains("99")
    );
    assert_eq!(newer.heard().lines().count(), 1);
    assert!(newer.heard().contains(r#""claims_versions":[1,2]"#));
}

#[tokio::test]
async fn claims_come_in_the_oldest_version_that_the_client_offers() {
    let rig = Rig::new("");
    let cell = rig.attested(0).await.unwrap();
    let known = cell.boot().claims();
    let mut connection = Direct::trusting(&cell, rig.port).connect().await;
    let proof = Proof::sign(&rig.keys(0), Purpose::Attest, &connection.exporter, unix_now());
    let (proof, nonce) = (proof.to_string(), Hex([1; 32]));
    for (offer, version) in [
        (json!({"nonce": nonce}), 1),
        (json!({"nonce": nonce, "claims_versions": [2, 1]}), 1),
        (json!({"nonce": nonce, "claims_versions": [2, 3]}), 2),
        (json!({"nonce": nonce, "claims_versions": [3]}), 2),
    ] {
        let headers = [(PROOF_HEADER, &*proof)];
        let answer = connection.send("POST", ATTEST_PATH, &headers, offer.to_string()).await;
        let attestation = Attestation::from_json(answer.body.as_bytes()).unwrap();
        let (tenant, cell_key, boot_ca) = (known.tenant, known.cell_key, known.boot_ca);
        let expected = Expected { tenant, binding: attestation.binding, cell_key, boot_ca };
        let appraisal = rig.policy().appraise(&attestation, &expected, SystemTime::now());
        assert_eq!(appraisal.verified().unwrap().claims().version, version, "{offer}");
    }
}
