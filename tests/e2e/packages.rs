//! The Python and Node packages. `tests/run packages` installs them in the folder `PACKAGES`, beside
//! the applications of `tests/packages`. Each line that one prints asks this test for something.

use std::{env, fs, path::PathBuf, process::Stdio};

use anchorite_client::Error;
use anchorite_loader::testing::{self, SavedAdapter};
use anchorite_protocol::Precision;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use crate::support::{
    stand_in::{OTHER_IMAGE, StandIn},
    *,
};

const SECRET: &str = "the merger closes on Friday";

fn installed(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("PACKAGES").expect("`tests/run packages` sets it")).join(name)
}

/// Its second tenant has room for one connection, which shows whether a request is still open.
fn rig() -> Rig {
    let tenants = vec![Some(""), Some("quota.connections = 1")];
    let rig = Rig::with_encoders(Plan { tenants, ..Plan::default() });
    let model = testing::layout_for_cuda(&testing::tiny_config(), Precision::Bf16).description;
    SavedAdapter::random(&model, 4, 1).write(rig.path("legal")).unwrap();
    let issue = "credential issue --key 0.key --user ann --role member --out ann.key";
    assert!(anchorite(rig.folder.path(), issue).status.success());
    rig
}

async fn drive(application: &mut Command) {
    let mut rig = rig();
    let stand_in = StandIn::of_another_image(&rig, 0).await;
    let trusted =
        rig.attested(0).await.unwrap().boot().appraisal().measurement().unwrap().to_string();
    let policy = fs::read_to_string(rig.path("policy.toml")).unwrap();
    fs::write(rig.path("other.toml"), policy.replace(&trusted, &OTHER_IMAGE.to_string())).unwrap();

    let client = rig.client_with_adapters(0, &["legal"]);
    let answer = async |model| {
        let request = with(prompt(SECRET, 12), json!({"model": model, "ignore_eos": false}));
        ask(&client, &request).await["choices"][0]["message"]["content"].take()
    };
    let answers = json!({"tiny": answer("tiny").await, "legal": answer("legal").await});
    assert_ne!(answers["tiny"], answers["legal"]);
    let (_, mut vectors) =
        post(&client, "/v1/embeddings", &json!({"model": "embedder", "input": SECRET})).await;
    let facts = json!({
        "url": rig.endpoint().to_string(), "stand_in": stand_in.endpoint.to_string(),
        "trusted": trusted, "other": OTHER_IMAGE, "prompt": SECRET, "answers": answers,
        "vector": vectors["data"][0]["embedding"].take(), "token": token_for(&rig.keys(0), "bob"),
    });

    application.current_dir(&rig.folder).arg(facts.to_string()).kill_on_drop(true);
    // A request that obeyed these would fail.
    application.envs(
        ["HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, format!("http://{}", stand_in.endpoint))),
    );
    let mut child = application.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let (mut lines, mut asked) = (BufReader::new(child.stdout.take().unwrap()).lines(), Vec::new());
    while let Some(line) = lines.next_line().await.unwrap() {
        let heard = || stand_in.secrets_heard(&rig.keys(0), SECRET);
        match &*line {
            "restart" => rig.restart().await,
            "still open" => {
                let other = rig.client(1).verify().await.err();
                assert!(matches!(other, Some(Error::Status { status: 429, .. })), "{other:?}");
            }
            "closed" => {
                drop(eventually("it is closed", async || rig.client(1).verify().await.ok()).await)
            }
            "heard nothing" => assert!(heard() == [false; 3] && !stand_in.heard().is_empty()),
            "heard all" => assert_eq!(heard(), [true; 3]),
            other => panic!("the application printed: {other}"),
        }
        asked.push(line);
        input.write_all(b"\n").await.unwrap();
    }
    assert!(child.wait().await.unwrap().success());
    for wanted in ["restart", "still open", "closed", "heard nothing", "heard all"] {
        assert!(asked.contains(&wanted.into()), "{wanted}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the wheel"]
async fn python_works_through_the_sdks_and_sends_nothing_unverified() {
    drive(Command::new(installed("venv/bin/python")).arg(installed("application.py"))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the tarball"]
async fn node_works_through_the_sdks_and_sends_nothing_unverified() {
    drive(Command::new("node").arg(installed("application.mjs"))).await;
}
