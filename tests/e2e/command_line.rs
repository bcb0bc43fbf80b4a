//! The commands, as a person runs them.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use crate::support::{PROGRAM, Plan, Rig, anchorite, processes, text, until};

fn assert_fails(rig: &Rig, arguments: &str, cause: &str) {
    let output = anchorite(rig.folder.path(), arguments);
    let error = text(&output.stderr);
    assert!(
        output.status.code() == Some(1) && error.lines().count() == 1 && error.contains(cause),
        "{arguments}: {error}"
    );
}

#[test]
fn a_bad_model_gives_one_line_and_status_1() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let cases: [(&str, Damage, &str); 7] = [
        ("config.json", |_| None, "config.json"),
        ("model.safetensors", |_| None, "model.safetensors"),
        ("model.safetensors", |bytes| Some(bytes[..bytes.len() / 2].into()), "model.safetensors"),
        (
            "model.safetensors",
            |_| Some(b"version https://git-lfs.github.com/spec/v1".into()),
            "model.safetensors",
        ),
        ("tokenizer.json", |_| Some(b"{}".into()), "tokenizer"),
        ("config.json", |_| Some(b"{".into()), "config.json"),
        (
            "config.json",
            |bytes| Some(text(&bytes).replace("Llama", "Mamba").replace("llama", "mamba").into()),
            "amba",
        ),
    ];
    for (file, damage, cause) in cases {
        let rig = Rig::prepare(Plan::default());
        let path = rig.path(&format!("tiny/{file}"));
        damage(fs::read(&path).unwrap())
            .map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))
            .unwrap();
        assert_fails(&rig, "serve --config anchorite.toml", cause);
    }
}

#[test]
fn other_mistakes_give_one_line_and_status_1_and_usage_gives_2() {
    let mut rig = Rig::prepare(Plan::default());
    assert_fails(&rig, "demo --model ./absent --once", "no model folder");
    assert_fails(&rig, "demo --model tiny --device cuda --once", "CUDA");
    assert_fails(&rig, "serve --config absent.toml", "cannot read absent.toml");
    assert_fails(&rig, "token --key anchorite.toml", "anchorite.toml: line 3: unknown key");
    assert_fails(&rig, "evidence check absent", "cannot read absent");
    assert_fails(&rig, "cell", "not by hand");
    assert_eq!(
        anchorite(rig.folder.path(), "verify http://plain --key 0.key").status.code(),
        Some(2)
    );

    for (settings, cause) in [
        ("thread = 2", "anchorite.toml: line 4: unknown key `thread`; the nearest is `threads`"),
        ("require_sandbox = ['cgroup']", "sandbox layer `cgroup`"),
        ("cgroup = '/tmp'", "not a cgroup v2 directory"),
        ("timers.hang = 0", "timer"),
        ("model_name = 'a\"b'", "`model_name` must be"),
    ] {
        rig.plan.settings = settings.into();
        rig.write_config();
        assert_fails(&rig, "serve --config anchorite.toml", cause);
    }
    if !std::path::Path::new("/sys/kernel/config/tsm").exists() {
        let hardware = Rig::prepare(Plan { platform: "hardware", ..Plan::default() });
        assert_fails(&hardware, "serve --config anchorite.toml", "no attestation device");
    }
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    (rig.port, rig.plan.settings) = (taken.local_addr().unwrap().port(), String::new());
    rig.write_config();
    assert_fails(&rig, "serve --config anchorite.toml", "in use");
    assert_fails(
        &rig,
        &format!("proxy localhost:1 --key 0.key --listen 127.0.0.1:{}", rig.port),
        "in use",
    );
}

#[test]
fn a_new_tenant_goes_from_keygen_to_a_chat() {
    let mut rig = Rig::prepare(Plan::default());
    let folder = rig.folder.path().to_owned();
    fs::remove_file(rig.path("0.key")).unwrap();
    let printed = text(&anchorite(&folder, "keygen --out 0.key").stdout);
    let keys = rig.keys(0);
    assert!(
        printed.contains(&keys.public_key().to_string())
            && printed.contains(&keys.tenant_id().to_string())
    );
    assert_eq!(fs::metadata(rig.path("0.key")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_fails(&rig, "keygen --out 0.key", "already exists");
    assert_eq!(rig.keys(0).public_key(), keys.public_key());

    rig.start();
    let digest = text(&anchorite(&folder, "digest tiny").stdout);
    let [root, measurement] =
        ["simulated_root", "measurement"].map(|name| rig.ready[name].as_str().unwrap());
    let trusted = format!(
        "--simulated-root {root} --measurement {measurement} --model-digest {}",
        digest.trim()
    );
    assert!(anchorite(&folder, &format!("policy init {trusted} --out mine.toml")).status.success());

    let mut chat = Command::new(PROGRAM);
    chat.args([
        "chat",
        &format!("localhost:{}/v1/", rig.port),
        "--key",
        "0.key",
        "--policy",
        "mine.toml",
        "--max-tokens",
        "30",
    ]);
    let mut chat = chat
        .current_dir(&folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all(b"Hello\nAnd again\n").unwrap();
    let output = chat.wait_with_output().unwrap();
    assert!(
        output.status.success()
            && output.stdout.len() > 2
            && text(&output.stderr).contains("SIMULATED"),
        "{output:?}"
    );
}

#[test]
fn the_demo_gives_its_tour() {
    let rig = Rig::prepare(Plan::default());
    let output = anchorite(rig.folder.path(), "demo --model tiny --once");
    let tour = text(&output.stdout);
    assert!(output.status.success(), "{tour}{}", text(&output.stderr));
    for part in [
        "SIMULATED",
        "Refused: ",
        "tenant-2 sends the same      0 of",
        "curl http://127.0.0.1:",
        "from openai import OpenAI",
    ] {
        assert!(tour.contains(part), "{part}: {tour}");
    }
}

#[tokio::test]
async fn the_demo_keeps_its_tenants_in_a_folder_and_ctrl_c_leaves_no_process() {
    let rig = Rig::prepare(Plan::default());
    let mut demo = Command::new(PROGRAM);
    demo.args("demo --model tiny --dir kept --tenants 3 --json".split(' '))
        .current_dir(&rig.folder);
    let mut demo =
        demo.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let line = BufReader::new(demo.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let first: Value = serde_json::from_str(&line).unwrap();
    let [endpoint, key, policy] =
        [&first["endpoint"], &first["tenants"][2]["key_file"], &first["policy"]]
            .map(|value| value.as_str().unwrap());
    assert!(
        anchorite(rig.folder.path(), &format!("verify {endpoint} --key {key} --policy {policy}"))
            .status
            .success()
    );

    let family = processes::family(demo.id());
    assert!(family.len() >= 5);
    kill_process_group(Pid::from_child(&demo), Signal::INT).unwrap();
    assert!(demo.wait().unwrap().success());
    until("every process ends", || !family.iter().any(|process| processes::is_alive(process.pid)))
        .await;

    let second: Value = serde_json::from_slice(
        &anchorite(rig.folder.path(), "demo --model tiny --dir kept --json --once").stdout,
    )
    .unwrap();
    assert_eq!(second["tenants"][1]["id"], first["tenants"][1]["id"]);
}
