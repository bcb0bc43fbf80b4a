//! The routes beyond completions have all that those have: receipts, frames, keys and quotas.

use std::fs;

use serde_json::{Value, json};

use crate::support::{direct::Direct, proxy::RunningProxy, *};

#[tokio::test]
async fn every_route_has_a_receipt_that_names_its_model() {
    let rig = Rig::with_encoders(Plan::default());
    for (number, (path, request)) in
        other_routes("the merger closes on Friday").into_iter().enumerate()
    {
        let proxy =
            RunningProxy::start(&rig, &format!("{} --receipts kept{number}", rig.target(0))).await;
        let reply = proxy.post(path, &request).send().await.unwrap().error_for_status().unwrap();
        fs::write(rig.path("received"), reply.bytes().await.unwrap()).unwrap();
        fs::write(rig.path("sent"), request.to_string()).unwrap();
        let kept =
            fs::read_dir(rig.path(&format!("kept{number}"))).unwrap().next().unwrap().unwrap();
        let check = |texts| {
            let command = format!(
                "receipt check kept{number}/{} --policy policy.toml --json {texts}",
                kept.file_name().display()
            );
            serde_json::from_slice::<Value>(&anchorite(rig.folder.path(), &command).stdout).unwrap()
        };
        let verdict = check("--request sent --reply received");
        assert_eq!(verdict["accepted"], true, "{path}: {verdict}");
        let mut models = rig.ready["models"].as_array().unwrap().iter();
        assert_eq!(
            verdict["receipt"]["model_digest"],
            models.find(|it| it["name"] == request["model"]).unwrap()["digest"]
        );
        assert_eq!(check("--reply sent")["accepted"], false);
    }
}

#[tokio::test]
async fn every_route_is_padded_unless_shaping_is_off() {
    let tenants = vec![Some(""), Some("traffic_shaping = 'none'")];
    let rig = Rig::with_encoders(Plan { tenants, ..Plan::default() });
    for tenant in [0, 1] {
        let (mut cell, key) =
            (Direct::to(&rig, tenant).await.connect().await, token(&rig.keys(tenant)));
        for (path, request) in other_routes("high water") {
            let reply = cell.send("POST", path, &[("x-api-key", &key)], request.to_string()).await;
            assert_eq!(reply.status, 200, "{path}: {}", reply.body);
            assert_eq!(reply.body.len().is_multiple_of(512), tenant == 0, "{path}");
        }
    }
}

#[tokio::test]
async fn case_gzip_and_other_refusals_have_the_routes_own_shape() {
    let rig = Rig::new("");
    let (cell, key) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    for (path, is_anthropics) in [(CHAT, false), ("/v1/embeddings", false), ("/v1/messages", true)]
    {
        for encoding in ["gzip", "br", "zstd"] {
            let headers = [("x-api-key", &*key), ("content-encoding", encoding)];
            let direct = cell.connect().await.send("POST", path, &headers, vec![0x1f, 0x8b]).await;
            let proxied = proxy
                .post(path, &json!({}))
                .header("content-encoding", encoding)
                .send()
                .await
                .unwrap();
            assert_eq!([direct.status, proxied.status().as_u16()], [415; 2]);
            for body in [direct.body, proxied.text().await.unwrap()] {
                let body: Value = serde_json::from_str(&body).unwrap();
                assert!(body["error"]["message"].as_str().unwrap().contains(encoding), "{body}");
                assert_eq!(body["type"] == "error", is_anthropics);
            }
        }
    }
    let stranger =
        cell.connect().await.send("POST", "/v1/messages", &[("x-api-key", "no")], "{}").await;
    assert!(
        stranger.status == 401 && stranger.body.contains("authentication_error"),
        "{}",
        stranger.body
    );
}

#[tokio::test]
async fn a_batch_of_any_allowed_size_is_answered_in_order() {
    let rig = Rig::with_encoders(Plan::default());
    let (client, input) = (rig.client(0), Vec::from_iter((0..2048).map(|n| (n % 7).to_string())));
    let (status, reply) =
        post(&client, "/v1/embeddings", &json!({"model": "embedder", "input": input})).await;
    assert_eq!(status, 200, "{reply}");
    let vector = |index: usize| &reply["data"][index]["embedding"];
    assert!((0..2048).all(
        |index| vector(index) == vector(index % 7) && vector(index) != vector((index + 1) % 7)
    ));
}

#[tokio::test]
async fn one_quota_of_tokens_covers_every_model() {
    let tenants = vec![Some("quota.tokens_per_minute = 60"), Some("")];
    let rig = Rig::with_encoders(Plan { tenants, ..Plan::default() });
    for (tenant, expected) in [(0, 429), (1, 200)] {
        let embed = json!({"model": "embedder", "input": vec!["x".repeat(100); 6]});
        assert_eq!(post(&rig.client(tenant), "/v1/embeddings", &embed).await.0, 200);
        let (cell, key) = (Direct::to(&rig, tenant).await, token(&rig.keys(tenant)));
        assert_eq!(cell.chat(&key, &prompt("hi", 1)).await.status, expected);
    }
}
