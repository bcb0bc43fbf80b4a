//! Set-ups that are wrong, but start: each says what is wrong with it.

use std::{
    fs, io,
    process::{Command, Stdio},
    time::Duration,
};

use anchorite_client::Call;
use futures_util::future::join_all;
use rustix::process::Signal;

use crate::{operations::operate, support::*};

fn long() -> serde_json::Value {
    prompt(&"a long story ".repeat(40), 2)
}

#[tokio::test]
async fn a_lack_of_descriptors_is_named_and_is_neither_a_crash_nor_a_takeover() {
    const TENANTS: usize = 24;
    let rig = Rig::from(Plan {
        settings: "timers.cell_idle = '1s'".into(),
        tenants: vec![Some(""); TENANTS],
        wrapper: &["prlimit", "--nofile=64"],
        ..Plan::default()
    });
    assert!(rig.log().contains("open files is 64") && rig.log().contains("descriptor_limit_low"));
    let works = async |tenant| {
        let (client, call) = (rig.client(tenant), Call::post(CHAT, &prompt("hi", 1)));
        let reply = tokio::time::timeout(Duration::from_secs(10), client.send(&call)).await;
        reply.is_ok_and(|reply| reply.is_ok_and(|reply| reply.status() == 200))
    };
    join_all((0..TENANTS).map(works)).await;
    until("a failed start is logged", || rig.log().contains("descriptors were short")).await;
    eventually("service returns", async || works(0).await.then_some(())).await;
    let log = rig.log();
    assert!(log.contains("raise the hard limit on open files [out_of_descriptors]"), "{log}");
    assert!(!log.contains("process_crashed") && !log.contains("process_strayed"), "{log}");
}

#[tokio::test]
async fn two_configs_in_one_folder_are_warned_and_neither_deletes_the_others_cache() {
    let mut rig = Rig::new("");
    assert!(!rig.log().contains("files_shared"));
    let second = fs::read_to_string(rig.path("anchorite.toml")).unwrap();
    fs::write(rig.path("second.toml"), &second).unwrap();
    ask(&rig.client(0), &long()).await;
    rig.restart().await;
    for key in ["store.folder", "usage_log"] {
        let warns = |line: &str| line.contains("second.toml also uses") && line.contains(key);
        assert!(rig.log().lines().any(warns), "{}", rig.log());
    }

    let remove = |rig: &Rig| {
        fs::write(rig.path("second.toml"), &second).unwrap();
        let output = anchorite(rig.folder.path(), "tenant remove t0 --config second.toml");
        assert!(output.status.success(), "{output:?}");
        text(&output.stderr).contains("Its sealed blocks stay")
    };
    assert!(remove(&rig));
    assert!(cached(&ask(&rig.client(0), &long()).await) > 0);
    // A config that nothing runs with, such as a backup, keeps no blocks alive.
    rig.stop(Signal::TERM).await;
    assert!(!remove(&rig) && rig.stored().is_empty());

    let apart = format!("usage_log = 'second.jsonl'\nstore.folder = 'second'\n{second}");
    fs::write(rig.path("second.toml"), apart).unwrap();
    rig.start();
    assert_eq!(rig.log().matches("files_shared").count(), 2);
}

#[tokio::test]
async fn a_quota_without_its_unit_starts_with_a_warning_and_no_tier_seems_overfull() {
    let tenants = vec![
        Some("traffic_shaping = 'none'\nquota.sealed_memory = '50KB'\nquota.host_storage = '50KB'"),
        Some("quota.kv_memory = 1"),
    ];
    let rig = Rig::from(Plan { tenants, ..Plan::default() });
    assert!(rig.log().contains("tenant `t1` has a `kv_memory` of 1 bytes"), "{}", rig.log());
    assert_eq!(rig.log().matches("[quota_too_small]").count(), 1);
    operate(&rig, "tenant quota t1 weight=2").unwrap();

    ask(&rig.client(0), &long()).await;
    for tier in ["sealed_memory", "host_storage"] {
        let held =
            async || rig.status(0)["cache"][tier]["bytes"].as_u64().filter(|it| *it >= 50_000);
        assert_eq!(eventually("the tier is full", held).await, 50_000);
    }
}

#[test]
fn a_reader_that_leaves_changes_neither_a_commands_work_nor_its_status() {
    let rig = Rig::new("");
    fs::write(rig.path("said"), "Hello\n").unwrap();
    for (arguments, status) in [
        ("status --config anchorite.toml", 0),
        ("tenant list --config anchorite.toml", 0),
        ("tenant remove t1 --config anchorite.toml", 0),
        ("keygen --out new.key", 0),
        ("completions bash", 0),
        ("--help", 0),
        (&format!("verify {}", rig.target(0)), 0),
        (&format!("verify {} --key 0.key --json", rig.endpoint()), 1),
        (&format!("chat {} --max-tokens 30", rig.target(0)), 0),
    ] {
        let output = Command::new(PROGRAM)
            .args(arguments.split(' '))
            .current_dir(&rig.folder)
            .stdin(fs::File::open(rig.path("said")).unwrap())
            .stdout(Stdio::from(io::pipe().map(|(_, writer)| writer).unwrap()))
            .output()
            .unwrap();
        let errors = text(&output.stderr);
        assert!(
            output.status.code() == Some(status) && !errors.contains("pipe"),
            "{arguments}: {errors}"
        );
    }
    assert!(rig.path("new.key").exists());
    assert!(!operate(&rig, "status").unwrap().contains("t1 "));
}
