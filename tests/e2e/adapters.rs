//! A tenant's LoRA adapters, from its folder to a receipt.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use anchorite_client::{Adapter, Call};
use anchorite_loader::testing::{self, SavedAdapter};
use anchorite_protocol::{
    Hex, Precision,
    adapter::{self, MAX_ARCHIVE_BYTES, PIECE_BYTES, USE_HEADER},
    sha256,
};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{direct::Direct, proxy::RunningProxy, stand_in::StandIn, *};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Deep enough that an adapter of the highest rank is sealed in two pieces.
fn config() -> Value {
    with(testing::tiny_config(), json!({"num_hidden_layers": 3}))
}

fn tiny_adapter(rank: usize, seed: u64) -> SavedAdapter {
    SavedAdapter::random(
        &testing::layout_for_cuda(&config(), Precision::Bf16).description,
        rank,
        seed,
    )
}

/// Writes the adapters of `NAMES`.
fn rig_of(plan: Plan) -> Rig {
    let mut rig = Rig::prepare(plan);
    testing::write_folder(rig.path("tiny"), &testing::random_model(&config(), 1, "BF16", 1))
        .unwrap();
    rig.start();
    for (name, rank) in NAMES.into_iter().zip([4, 16, 256]) {
        tiny_adapter(rank, rank as u64).write(rig.path(name)).unwrap();
    }
    rig
}

fn tenants(lines: &[&'static str]) -> Plan {
    Plan { tenants: lines.iter().copied().map(Some).collect(), ..Plan::default() }
}

fn under(model: &str) -> Value {
    with(prompt(&"a prompt of several blocks ".repeat(3), 12), json!({"model": model}))
}

/// What a client that has the adapter's files would send.
struct Raw {
    digest: Hex<32>,
    choice: Value,
    archive: Vec<u8>,
}

impl Raw {
    async fn of(rig: &Rig, rank: usize) -> Self {
        let archive = tiny_adapter(rank, rank as u64).archive();
        let (secret, base) =
            (sha256(&archive), rig.attested(0).await.unwrap().boot().claims().model.digest);
        Self {
            digest: adapter::digest(&secret),
            choice: json!({"name": "raw", "base": base, "secret": secret}),
            archive,
        }
    }

    async fn send(
        &self,
        rig: &Rig,
        tenant: usize,
        method: &str,
        route: &str,
        body: Vec<u8>,
    ) -> (u16, String) {
        let (bearer, choice) =
            (format!("Bearer {}", token(&rig.keys(tenant))), self.choice.to_string());
        let (path, headers) = (
            adapter::path(&self.digest, route),
            [("authorization", &*bearer), (USE_HEADER, &choice)],
        );
        let answer =
            Direct::to(rig, tenant).await.connect().await.send(method, &path, &headers, body).await;
        (answer.status, answer.body)
    }

    /// The status of a request that brings no adapter with it.
    async fn status(&self, rig: &Rig, tenant: usize) -> u16 {
        self.send(rig, tenant, "POST", CHAT, under("raw").to_string().into()).await.0
    }
}

#[tokio::test]
async fn adapters_batch_with_the_base_as_if_alone_and_share_no_cache() {
    let rig = rig_of(tenants(&["wipe_delay = '1m'", ""]));
    let (alone, together) =
        (rig.client_with_adapters(0, &NAMES), rig.client_with_adapters(1, &NAMES));
    let (requests, mut solo) = (["tiny", "a", "b", "c"].map(under), Vec::new());
    for request in &requests {
        let reply = ask(&alone, request).await;
        assert_eq!((cached(&reply), &reply["model"]), (0, &request["model"]));
        assert!(!solo.contains(&reply["choices"]));
        assert!(cached(&ask(&alone, request).await) > 64, "the control");
        solo.push(reply["choices"].clone());
    }
    let batch =
        join_all(requests.iter().cycle().take(12).map(|request| ask(&together, request))).await;
    assert!(batch.iter().map(|reply| &reply["choices"]).eq(solo.iter().cycle().take(12)));

    // The scope follows the files, and not their name.
    alone.add_adapter("a", Adapter::open(rig.path("b")).unwrap()).unwrap();
    let renamed = ask(&alone, &under("a")).await;
    assert!(cached(&renamed) > 64 && renamed["choices"] == solo[2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_lists_an_adapter_and_runs_it_in_every_dialect_with_its_digest_in_each_receipt() {
    let rig = rig_of(Plan::default());
    let proxy = RunningProxy::start(
        &rig,
        &format!("{} --adapter a=a --adapter org/b=b --receipts kept", rig.target(0)),
    )
    .await;
    assert_eq!(proxy.ready["models"], json!(["tiny", "a", "org/b"]));
    let digest = text(&anchorite(rig.folder.path(), "digest b").stdout).trim().to_owned();
    let get = async |path: &str| -> Value {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let response =
            http.get(format!("http://{}{path}", proxy.address)).bearer_auth(&proxy.api_key).send();
        serde_json::from_slice(&response.await.unwrap().bytes().await.unwrap()).unwrap()
    };
    let listed = get("/v1/models").await["data"].take();
    assert_eq!(
        json!([listed[1]["id"], listed[2]["parent"], listed[2]["digest"]]),
        json!(["a", "tiny", digest])
    );
    assert_eq!(get("/v1/models/org%2Fb").await, listed[2]);

    let completion = json!({"model": "tiny", "prompt": "high", "max_tokens": 30, "temperature": 0});
    let routes =
        other_routes("high water").into_iter().filter(|(_, request)| request["model"] == "tiny");
    for (path, request) in
        routes.chain([(CHAT, prompt("high", 30)), ("/v1/completions", completion)])
    {
        let response = proxy
            .post(path, &with(request.clone(), json!({"model": "org/b"})))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), 200, "{path}");
        let reply = response.text().await.unwrap();
        assert!(
            reply.contains(&format!("/v1/adapters/{digest}/")) && !reply.contains("\"tiny\""),
            "{reply}"
        );
        if request["stream"] != true && !path.contains("token") {
            let base = proxy.post(path, &request).send().await.unwrap().text().await.unwrap();
            let [ours, base] = [&reply, &base].map(|it| serde_json::from_str::<Value>(it).unwrap());
            let words =
                |it: &Value| json!([it["choices"], it["content"], it["output"][0]["content"]]);
            assert!(ours["model"] == "org/b" && words(&ours) != words(&base), "{path}");
        }
    }
    let refusal =
        proxy.post("/v1/embeddings", &json!({"model": "a", "input": "x"})).send().await.unwrap();
    assert!(refusal.text().await.unwrap().contains("wrong_model_kind"));

    let check = |file: &str| {
        anchorite(rig.folder.path(), &format!("receipt check {file} --policy policy.toml"))
    };
    assert!(check("kept").status.success());
    let reply = proxy.post(CHAT, &under("org/b")).send().await.unwrap().bytes().await.unwrap();
    let file = format!(
        "kept/{}.json",
        serde_json::from_slice::<Value>(&reply).unwrap()["id"].as_str().unwrap()
    );
    assert!(text(&check(&file).stdout).contains(&format!("ok         adapter: {digest}")));
    let kept = fs::read_to_string(rig.path(&file)).unwrap();
    for changed in
        [kept.replace(&digest, &"0".repeat(64)), kept.replace(&format!("/adapters/{digest}"), "")]
    {
        fs::write(rig.path(&file), changed).unwrap();
        assert!(text(&check(&file).stdout).contains("signature does not hold"));
    }
}

#[tokio::test]
async fn a_sealed_adapter_outlives_a_restart_and_one_that_is_swapped_or_forgotten_is_sent_again() {
    let mut rig = rig_of(tenants(&[""]));
    let (client, raw) = (rig.client_with_adapters(0, &NAMES), Raw::of(&rig, 256).await);
    assert_eq!(raw.status(&rig, 0).await, 409);
    let expected = ask(&client, &under("c")).await["choices"].take();
    let pieces = |rig: &Rig| {
        let is_piece = |path: &_| fs::metadata(path).is_ok_and(|it| it.len() > PIECE_BYTES as u64);
        Vec::from_iter(rig.stored().into_iter().filter(is_piece))
    };
    rig.restart().await;
    let own = pieces(&rig);
    assert_eq!(own.len(), 2);
    assert_eq!(raw.status(&rig, 0).await, 409, "it takes the tenant's key");
    client.verify().await.unwrap();
    assert_eq!(raw.status(&rig, 0).await, 200, "it is restored, and not sent");
    assert_eq!(ask(&client, &under("c")).await["choices"], expected);

    ask(&client, &under("a")).await;
    rig.stop(Signal::TERM).await;
    let other = pieces(&rig).into_iter().find(|path| !own.contains(path)).unwrap();
    for piece in &own {
        fs::copy(&other, piece).unwrap();
        rig.start();
        client.verify().await.unwrap();
        assert_eq!(raw.status(&rig, 0).await, 409);
        assert_eq!(ask(&client, &under("c")).await["choices"], expected);
        rig.stop(Signal::TERM).await;
    }

    rig.start();
    assert_eq!(ask(&client, &under("c")).await["choices"], expected);
    rig.attested(0).await.unwrap().forget_key(&rig.keys(0)).await.unwrap();
    assert_eq!((raw.status(&rig, 0).await, pieces(&rig).len()), (409, 0));
    assert_eq!(ask(&client, &under("c")).await["choices"], expected);
}

#[tokio::test]
async fn neither_another_tenant_nor_a_digest_alone_can_use_an_adapter_and_pooled_tenants_are_refused()
 {
    let rig = rig_of(tenants(&["wipe_delay = '1m'", "", "isolation = 'pooled'"]));
    rig.accept_pooled();
    ask(&rig.client_with_adapters(0, &NAMES), &under("a")).await;
    let mut raw = Raw::of(&rig, 4).await;
    assert_eq!([raw.status(&rig, 0).await, raw.status(&rig, 1).await], [200, 409]);
    let (status, refusal) = raw.send(&rig, 1, "PUT", "", Raw::of(&rig, 16).await.archive).await;
    assert!(status == 400 && refusal.contains("the digest that names it"), "{refusal}");
    assert_eq!(raw.status(&rig, 1).await, 409);
    raw.choice["secret"] = json!(raw.digest);
    assert_eq!([raw.status(&rig, 0).await, raw.status(&rig, 1).await], [403, 403]);

    let (status, refusal) = call(&rig.client_with_adapters(2, &NAMES), &under("a")).await;
    assert!(status == 403 && refusal.to_string().contains("shares its engine"), "{refusal}");
}

#[tokio::test]
async fn an_appliance_that_fails_the_policy_is_sent_nothing_of_an_adapter() {
    let rig = rig_of(Plan::default());
    let stand_in = StandIn::of_another_image(&rig, 0).await;
    let client = anchorite_client::Client::new(
        stand_in.endpoint.clone(),
        rig.keys(0),
        rig.policy(),
        Default::default(),
    );
    client.add_adapter("a", Adapter::open(rig.path("a")).unwrap()).unwrap();
    assert!(client.check_adapter("a").await.unwrap_err().is_distrust());
    assert!(client.send(&Call::post(CHAT, &under("a"))).await.unwrap_err().is_distrust());
    assert!(stand_in.heard().contains("nonce") && !stand_in.heard().contains("adapter"));
}

#[tokio::test]
async fn adapters_take_turns_within_the_quota_and_bad_ones_get_4xx() {
    let rig = rig_of(tenants(&[
        "quota.adapter_memory = '100KiB'\nquota.sealed_memory = 0\nwipe_delay = '1m'",
    ]));
    let mut damaged = tiny_adapter(256, 1);
    damaged.safetensors.truncate(1 << 20);
    damaged.write(rig.path("cut")).unwrap();
    let client = rig.client_with_adapters(0, &["a", "b", "c", "cut"]);
    for (name, status, cause) in
        [("c", 413, "`adapter_memory` is 100 KiB"), ("cut", 400, "adapter_damaged")]
    {
        let (got, refusal) = call(&client, &under(name)).await;
        assert!(got == status && refusal.to_string().contains(cause), "{refusal}");
    }
    let first = ask(&client, &under("a")).await["choices"].take();
    let running =
        client.send(&Call::post(CHAT, &with(endless(), json!({"model": "b"})))).await.unwrap();
    assert_eq!((running.status().as_u16(), call(&client, &under("a")).await.0), (200, 429));
    drop(running);
    let again = eventually("the other adapter is idle", async || {
        Some(call(&client, &under("a")).await).filter(|it| it.0 == 200)
    });
    assert_eq!(again.await.1["choices"], first);

    // Its length is enough to refuse it.
    let (raw, mut tls) = (Raw::of(&rig, 4).await, Direct::to(&rig, 0).await.tls().await);
    let raw_head = |length| {
        let (path, token, choice) =
            (adapter::path(&raw.digest, ""), token(&rig.keys(0)), &raw.choice);
        format!(
            "PUT {path} HTTP/1.1\r\nauthorization: Bearer {token}\r\n{USE_HEADER}: {choice}\r\ncontent-length: {length}\r\n\r\n"
        )
    };
    tokio::io::AsyncWriteExt::write_all(&mut tls, raw_head(MAX_ARCHIVE_BYTES + 1).as_bytes())
        .await
        .unwrap();
    let mut answer = [0; 12];
    tokio::io::AsyncReadExt::read_exact(&mut tls, &mut answer).await.unwrap();
    assert_eq!(text(&answer), "HTTP/1.1 413");
    let base = client.send(&Call::post(CHAT, &under("tiny"))).await.unwrap();
    assert!(base.status() == 200 && base.into_body().collect().await.is_ok());
}

#[tokio::test]
async fn among_several_models_the_config_or_a_flag_names_the_base_and_a_mistake_stops_the_command()
{
    let mut rig = rig_of(tenants(&[""]));
    rig.add_model("other", &testing::random_model(&config(), 9, "BF16", 1));
    rig.restart().await;
    let chat = |flags: &str| {
        let mut command = Command::new(PROGRAM);
        command
            .current_dir(&rig.folder)
            .args(format!("chat {} --max-tokens 2 {flags}", rig.target(0)).split(' '));
        let mut chat = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _ = chat.stdin.take().unwrap().write_all(b"hello\n");
        chat.wait_with_output().unwrap()
    };
    let mut adapter = tiny_adapter(4, 1);
    adapter.config["base_model_name_or_path"] = "org/unknown".into();
    adapter.write(rig.path("unknown")).unwrap();
    adapter.config = json!({"peft_type": "LORA", "use_dora": true, "base_model_name_or_path": r"C:\\models\\Other\\"});
    adapter.write(rig.path("dora")).unwrap();
    fs::create_dir(rig.path("pickle")).unwrap();
    ["adapter_config.json", "adapter_model.bin"]
        .iter()
        .for_each(|it| fs::write(rig.path("pickle").join(it), "{}").unwrap());
    for (flags, cause) in [
        ("--adapter x=unknown", "`tiny`, `other`; use --adapter-base x=MODEL"),
        ("--adapter x=a --adapter-base x=third", "`tiny`, `other`"),
        ("--adapter x=a --adapter-base y=tiny", "no --adapter does"),
        ("--adapter x=a --adapter x=b", "two adapters are named `x`"),
        (
            "--adapter x=dora",
            "400: the adapter is not supported: adapter_config.json sets `use_dora`",
        ),
        ("--adapter x=pickle", "safe_serialization=True"),
        ("--adapter x=nowhere", "cannot read nowhere/adapter_config.json"),
        ("--adapter é=a", "an adapter's name has"),
        ("--adapter a", "expected the adapter's name"),
    ] {
        let output = chat(flags);
        assert!(
            !output.status.success() && text(&output.stderr).contains(cause),
            "{flags}: {}",
            text(&output.stderr)
        );
    }
    assert!(chat("--adapter x=unknown --adapter-base x=other").status.success());

    let client = rig.client_with_adapters(0, &["a"]);
    client.add_adapter("moved", Adapter::open(rig.path("a")).unwrap().on_model("other")).unwrap();
    assert_ne!(
        ask(&client, &under("a")).await["choices"],
        ask(&client, &under("moved")).await["choices"]
    );
}
