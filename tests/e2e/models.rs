//! Several models on one endpoint.

use anchorite_client::{Call, Error};
use anchorite_loader::testing::{random_model, tiny_config};
use http_body_util::BodyExt;
use hyper::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// The first tenant has every model, the second two of them, and the third one.
fn plan() -> Plan {
    let limits = ["", "models = ['tiny', 'text-embedding-3-small']", "models = ['embedder']"];
    Plan { tenants: limits.map(Some).into(), ..Plan::default() }
}

fn digest(rig: &Rig, model: &str) -> String {
    text(&anchorite(rig.folder.path(), &format!("digest {model}")).stdout).trim().into()
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_its_own_models() {
    let rig = Rig::with_encoders(plan());
    let listed = async |tenant| {
        let body = rig
            .client(tenant)
            .send(&Call { method: Method::GET, ..Call::post("/v1/models", &Value::Null) })
            .await
            .unwrap()
            .into_body();
        let list: Value =
            serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        let row = |it: &Value| {
            format!("{} {} {}", it["id"], it["kind"], it["context_length"]).replace('"', "")
        };
        Vec::from_iter(list["data"].as_array().unwrap().iter().map(row))
    };
    let all = ["tiny chat 16384", "embedder embedding 128", "reranker rerank 128"];
    assert_eq!(
        [listed(0).await, listed(1).await, listed(2).await],
        [&all[..], &all[..2], &all[1..2]]
    );

    let rerank = json!({"model": "reranker", "query": "a", "documents": ["b"]});
    for (tenant, expected) in
        [[200, 200, 200], [200, 200, 404], [404, 200, 404]].into_iter().enumerate()
    {
        let client = rig.client(tenant);
        let (status, vectors) = post(
            &client,
            "/v1/embeddings",
            &json!({"model": "text-embedding-3-small", "input": "a"}),
        )
        .await;
        assert_eq!(vectors["model"], "embedder");
        assert_eq!(
            [
                call(&client, &prompt("hi", 1)).await.0,
                status,
                post(&client, "/v1/rerank", &rerank).await.0
            ],
            expected
        );
    }
    let (status, refusal) =
        call(&rig.client(0), &with(prompt("hi", 1), json!({"model": "embedder"}))).await;
    assert_eq!((status, &refusal["error"]["code"]), (400, &json!("wrong_model_kind")));
}

#[tokio::test]
async fn a_policy_that_lacks_one_of_the_tenants_models_refuses() {
    let rig = Rig::with_encoders(plan());
    let version = async |tenant| {
        let cell = rig.attested(tenant).await.unwrap();
        let claims: Value = serde_json::from_str(&cell.boot().attestation().claims).unwrap();
        claims["version"].as_u64().unwrap()
    };
    assert_eq!([version(0).await, version(1).await, version(2).await], [2, 2, 1]);

    rig.edit_policy(&digest(&rig, "reranker"), &"0".repeat(64));
    let refusal = rig.attested(0).await.err().unwrap();
    assert!(
        matches!(refusal, Error::Refused(_))
            && refusal.to_string().contains(&digest(&rig, "reranker")),
        "{refusal}"
    );
    assert!(rig.attested(1).await.is_ok() && rig.attested(2).await.is_ok());
}

#[tokio::test]
async fn two_chat_models_share_no_cache_and_are_billed_apart() {
    for (settings, tenant) in [
        ("", "traffic_shaping = 'none'"),
        ("max_pooled = 1", "traffic_shaping = 'none'\nisolation = 'pooled'"),
    ] {
        let mut rig = Rig::prepare(Plan {
            settings: settings.into(),
            tenants: vec![Some(tenant)],
            ..Plan::default()
        });
        rig.add_model("other", &random_model(&tiny_config(), 9, "BF16", 1));
        rig.add_encoders();
        rig.start();
        if !settings.is_empty() {
            rig.accept_pooled();
        }
        let (client, first) = (rig.client(0), prompt(&"a long story ".repeat(9), 4));
        let second = with(first.clone(), json!({"model": "other"}));
        let cold = [ask(&client, &first).await, ask(&client, &second).await];
        let warm = ask(&client, &second).await;
        assert!(cold.each_ref().map(cached) == [0, 0] && cached(&warm) > 0, "{settings}");
        assert!(cold[0]["choices"] != cold[1]["choices"] && warm["choices"] == cold[1]["choices"]);
        post(&client, "/v1/embeddings", &json!({"model": "embedder", "input": ["abc", "de"]}))
            .await;

        rig.stop(Signal::TERM).await;
        let checked = anchorite(
            rig.folder.path(),
            "usage check usage.jsonl --policy policy.toml --closed --json",
        );
        let verdict: Value = serde_json::from_slice(&checked.stdout).unwrap();
        let bill = &verdict["tenants"][rig.keys(0).tenant_id().to_string()];
        assert_eq!(
            (&verdict["accepted"], &bill["boots"], &bill["requests"]),
            (&json!(true), &json!(1), &json!(4)),
            "{verdict}"
        );
        let of =
            |name| bill["models"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        assert_eq!(["tiny", "other", "embedder"].map(|name| &of(name)["requests"]), [1, 2, 1]);
        assert_eq!(
            (&of("embedder")["prompt_tokens"], &of("embedder")["digest"]),
            (&json!(9), &json!(digest(&rig, "embedder")))
        );
    }
}

#[test]
fn a_mistake_among_the_models_is_named() {
    for (tables, tenant, cause) in [
        ("[[models]]\nsource = 'tiny'", "", "`tiny`"),
        ("[[models]]\nsource = 'tiny'\nname = 'b'\naliases = ['tiny']", "", "`tiny`"),
        ("[[models]]\nname = 'b'", "", "source"),
        ("[[models]]\nsource = 'gone'", "", "gone"),
        ("", "models = ['tinny']", "tinny"),
        ("", "models = []", "leave the key out"),
    ] {
        let rig = Rig::prepare(Plan {
            settings: tables.into(),
            tenants: vec![Some(tenant)],
            ..Plan::default()
        });
        let output = anchorite(rig.folder.path(), "serve --config anchorite.toml");
        assert!(
            !output.status.success() && text(&output.stderr).contains(cause),
            "{}",
            text(&output.stderr)
        );
    }
}
