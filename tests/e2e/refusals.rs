//! Proof first: each bad appliance is refused for its own reason, and is sent nothing secret.

use std::fs;

use anchorite_attester::Attester;
use anchorite_client::{Call, Client, Error, Options, Policy, TenantKeys, Unverified};
use anchorite_protocol::{ATTEST_PATH, Claims, Device, Isolation, WeightPlacement};
use anchorite_verify::{Attestation, Refusal};
use serde_json::json;

use crate::support::{
    CHAT, Plan, Rig, anchorite, ask,
    direct::Direct,
    prompt,
    stand_in::{Question, StandIn},
    text,
};

const SECRET: &str = "the merger closes on Friday";

/// The outcome of a chat, and whether the stand-in got the key, a token and the prompt.
async fn chat(rig: &Rig, stand_in: &StandIn, policy: Policy) -> (Option<Error>, [bool; 3]) {
    let client = Client::new(stand_in.endpoint.clone(), rig.keys(0), policy, Options::default());
    let outcome = client.send(&Call::post(CHAT, &prompt(SECRET, 1))).await;
    (outcome.err(), stand_in.secrets_heard(&rig.keys(0), SECRET))
}

async fn refused(rig: &Rig, stand_in: StandIn, policy: Policy) -> Vec<Refusal> {
    let (error, leaked) = chat(rig, &stand_in, policy).await;
    assert_eq!(leaked, [false; 3]);
    assert!(stand_in.heard().lines().map(|line| line.split(' ').nth(1).unwrap()).eq([ATTEST_PATH]));
    let Some(Error::Refused(appraisal)) = error else { panic!("not refused: {error:?}") };
    appraisal.refusals().into_iter().cloned().collect()
}

#[tokio::test]
async fn control_a_stand_in_that_meets_the_policy_hears_key_token_and_prompt() {
    let rig = Rig::new("");
    let honest = StandIn::impostor(&rig, rig.keys(0).tenant_id(), |_| ()).await;
    let (error, leaked) = chat(&rig, &honest, rig.policy()).await;
    assert!(error.is_none(), "{error:?}");
    assert_eq!(leaked, [true; 3]);
}

#[tokio::test]
async fn simulated_evidence_is_refused_by_default() {
    let rig = Rig::new("");
    let reasons = refused(
        &rig,
        StandIn::impostor(&rig, rig.keys(0).tenant_id(), |_| ()).await,
        Policy::default(),
    )
    .await;
    assert!(matches!(reasons[0], Refusal::Simulated { .. }), "{reasons:?}");
}

#[tokio::test]
async fn a_wrong_measurement_model_tenant_or_isolation_level_is_refused() {
    let rig = Rig::new("");
    let id = rig.keys(0).tenant_id();
    let reasons = refused(&rig, StandIn::of_another_image(&rig, 0).await, rig.policy()).await;
    assert!(matches!(reasons[..], [Refusal::Measurement { .. }]), "{reasons:?}");

    let other_model = StandIn::impostor(&rig, id, |claims| claims.model.digest.0[0] ^= 1).await;
    let reasons = refused(&rig, other_model, rig.policy()).await;
    assert!(matches!(reasons[..], [Refusal::ModelDigest { .. }]), "{reasons:?}");

    let other_tenant =
        StandIn::impostor(&rig, id, |claims| claims.tenant = TenantKeys::generate().tenant_id())
            .await;
    let reasons = refused(&rig, other_tenant, rig.policy()).await;
    assert!(matches!(reasons[..], [Refusal::Tenant { .. }]), "{reasons:?}");

    let pooled = StandIn::impostor(&rig, id, |claims| claims.isolation = Isolation::Pooled).await;
    let reasons = refused(&rig, pooled, rig.policy()).await;
    assert!(matches!(reasons[..], [Refusal::Isolation { .. }]), "{reasons:?}");
}

#[tokio::test]
async fn replayed_evidence_is_refused() {
    let rig = Rig::new("");
    let recorded =
        serde_json::to_string(rig.attested(0).await.unwrap().boot().attestation()).unwrap();
    let replayer =
        StandIn::start(rig.keys(0).tenant_id(), move |_| std::future::ready(recorded.clone()))
            .await;
    let reasons = refused(&rig, replayer, rig.policy()).await;
    assert!(matches!(reasons[0], Refusal::Replayed { .. }), "{reasons:?}");
}

#[tokio::test]
async fn genuine_evidence_relayed_through_another_connection_is_refused() {
    let rig = Rig::new("");
    for rewrites_the_exporter in [false, true] {
        let cell = Direct::to(&rig, 0).await;
        let relay = StandIn::start(rig.keys(0).tenant_id(), move |Question { binding, .. }| {
            let cell = cell.clone();
            async move {
                let mut upstream = cell.connect().await;
                let genuine = upstream
                    .send("POST", ATTEST_PATH, &[], json!({"nonce": binding.nonce}).to_string())
                    .await;
                let shown =
                    if rewrites_the_exporter { binding.exporter } else { upstream.exporter };
                genuine.body.replace(&upstream.exporter.to_string(), &shown.to_string())
            }
        });
        let reasons = refused(&rig, relay.await, rig.policy()).await;
        match rewrites_the_exporter {
            false => assert!(matches!(reasons[0], Refusal::Relayed { .. }), "{reasons:?}"),
            true => assert!(
                reasons.iter().any(|reason| matches!(reason, Refusal::ReportData { .. })),
                "{reasons:?}"
            ),
        }
    }
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    let rig = Rig::new("");
    let misnamed = StandIn::impostor(&rig, rig.keys(1).tenant_id(), |_| ()).await;
    let (error, leaked) = chat(&rig, &misnamed, rig.policy()).await;
    assert!(matches!(error, Some(Error::Certificate)) && leaked == [false; 3], "{error:?}");
}

#[tokio::test]
async fn only_the_same_tenant_and_boot_skip_attestation_and_only_within_max_age() {
    let mut rig = Rig::new("");
    let boot = rig.attested(0).await.unwrap().boot().clone();
    let connect = async |rig: &Rig, tenant| {
        Unverified::connect(&rig.endpoint(), rig.keys(tenant).tenant_id()).await.unwrap()
    };
    assert!(connect(&rig, 0).await.resume(&boot).is_ok());
    assert!(connect(&rig, 1).await.resume(&boot).is_err());

    rig.edit_policy("\nmax_age = ", "\nmax_age = 0 #");
    let strict = connect(&rig, 0).await.verify(&rig.keys(0), &rig.policy()).await.unwrap();
    assert!(connect(&rig, 0).await.resume(strict.boot()).is_err());

    rig.restart().await;
    assert!(connect(&rig, 0).await.resume(&boot).is_err());
}

#[tokio::test]
async fn a_client_attests_again_after_a_restart_and_refuses_a_changed_model() {
    let mut rig = Rig::new("");
    let client = rig.client(0);
    let before = ask(&client, &prompt("hello", 4)).await;
    rig.restart().await;
    assert_eq!(ask(&client, &prompt("hello", 4)).await["choices"], before["choices"]);

    let mut weights = fs::read(rig.path("tiny/model.safetensors")).unwrap();
    let last = weights.len() - 2;
    weights[last] ^= 1;
    fs::write(rig.path("tiny/model.safetensors"), weights).unwrap();
    rig.restart().await;
    let error = client.send(&Call::post(CHAT, &prompt(SECRET, 1))).await.unwrap_err();
    assert!(
        matches!(&error, Error::Refused(why) if matches!(why.refusals()[..], [Refusal::ModelDigest { .. }])),
        "{error}"
    );
}

#[tokio::test]
async fn a_policy_that_requires_a_gpu_takes_only_this_exchanges_gpu_evidence() {
    let rig = Rig::new("attest_gpu = true");
    let boot = rig.attested(0).await.unwrap().boot().clone();
    assert!(boot.claims().gpu.is_some() && boot.attestation().evidence.gpu.is_some());
    rig.edit_policy("\nrequired = false", "\nrequired = true");
    assert!(matches!(rig.attested(0).await, Err(Error::Refused(_))), "it computes on the CPU");

    for case in ["this exchange's", "another exchange's", "none"] {
        let attester = Attester::simulated_with_gpu(rig.simulator()).unwrap();
        let on_gpu = Claims {
            device: Device::Cuda,
            weight_placement: WeightPlacement::Private,
            gpu: attester.gpu_claim(),
            ..boot.claims().clone()
        };
        let stand_in =
            StandIn::start(on_gpu.tenant, move |Question { binding, cell_key, boot_ca }| {
                let claims = json!(Claims { cell_key, boot_ca, ..on_gpu.clone() }).to_string();
                let mut evidence = attester.evidence(&binding.report_data(&claims)).unwrap();
                match case {
                    "another exchange's" => evidence.gpu = attester.evidence(&[0; 64]).unwrap().gpu,
                    "none" => evidence.gpu = None,
                    _ => {}
                }
                std::future::ready(json!(Attestation::new(binding, claims, evidence)).to_string())
            });
        if case == "this exchange's" {
            assert_eq!(chat(&rig, &stand_in.await, rig.policy()).await.1, [true; 3], "the control");
        } else {
            let reasons = refused(&rig, stand_in.await, rig.policy()).await;
            assert!(reasons[0].code().contains("Gpu"), "{case}: {reasons:?}");
        }
    }
}

#[tokio::test]
async fn saved_evidence_of_either_platform_is_judged_again_offline() {
    for platform in ["simulated", "simulated-tdx"] {
        let mut rig = Rig::from(Plan { platform, ..Plan::default() });
        let run = |rig: &Rig, arguments: &str| {
            let output = anchorite(rig.folder.path(), arguments);
            let verdict: serde_json::Value = serde_json::from_slice(&output.stdout)
                .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
            assert_eq!(output.status.code(), Some(if verdict["accepted"] == true { 0 } else { 1 }));
            verdict
        };
        let live = run(&rig, &format!("verify {} --json --save-evidence saved", rig.target(0)));
        assert_eq!(
            (&live["accepted"], &live["claims"]["platform"]),
            (&json!(true), &json!("simulated")),
            "{live}"
        );
        assert_eq!(
            run(&rig, &format!("verify {} --key 0.key --json", rig.endpoint()))["accepted"],
            false
        );
        rig.stop(rustix::process::Signal::INT).await;

        let again = run(&rig, "evidence check saved --policy policy.toml --json");
        assert_eq!(
            (&again["accepted"], &again["claims"]),
            (&json!(true), &live["claims"]),
            "{again}"
        );
        assert_eq!(run(&rig, "evidence check saved --json")["accepted"], false);
    }
}
