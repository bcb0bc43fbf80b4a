//! Usage that cannot reach the log is printed, or else its loss is.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
};

use rustix::process::{Signal, geteuid};

use super::{check, records, requests, signing_often};
use crate::support::*;

async fn ask_once(rig: &Rig) {
    ask(&rig.client(0), &prompt("hello", 2)).await;
}

async fn logged(rig: &Rig, code: &str) {
    until(code, || rig.log().contains(code)).await;
}

/// What the manual tells an operator to do.
fn append_printed_lines(rig: &Rig) {
    let mut log = File::options().create(true).append(true).open(rig.path("usage.jsonl")).unwrap();
    for line in rig.log().lines().filter(|line| line.starts_with("{\"version\"")) {
        writeln!(log, "{line}").unwrap();
    }
}

fn billed(rig: &Rig) -> Option<u64> {
    requests(rig, &check(rig, &records(rig), "--policy policy.toml --closed"), 0)
}

/// Every write to `/dev/full` fails as on a full disk.
fn on_a_full_disk(plan: Plan) -> Rig {
    let mut rig = Rig::prepare(plan);
    symlink("/dev/full", rig.path("usage.jsonl")).unwrap();
    rig.start();
    rig
}

#[tokio::test]
async fn a_stop_on_a_full_disk_exits_with_1_and_prints_the_signed_lines() {
    for format in ["text", "json"] {
        let mut rig =
            on_a_full_disk(Plan { settings: format!("log = '{format}'"), ..Plan::default() });
        for _ in 0..3 {
            ask_once(&rig).await;
        }
        assert_eq!(rig.end(Signal::TERM).await.code(), Some(1));
        let log = rig.log();
        assert!(log.contains("No space left") && log.contains("usage_printed"), "{log}");
        assert!(log.lines().last().unwrap().contains("usage.jsonl lacks signed usage"), "{log}");

        fs::remove_file(rig.path("usage.jsonl")).unwrap();
        append_printed_lines(&rig);
        assert_eq!(billed(&rig), Some(3));
    }
}

#[tokio::test]
async fn a_stop_with_a_read_only_log_exits_with_1_and_prints_the_rest_of_the_boot() {
    // Root could write to it all the same.
    let wrapper: &[_] = if geteuid().is_root() {
        &["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    } else {
        &[]
    };
    let mut rig = Rig::from(Plan { wrapper, ..signing_often() });
    let path = rig.path("usage.jsonl");
    let set_mode = |mode| fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    ask_once(&rig).await;
    until("a statement", || records(&rig).len() == 2).await;
    set_mode(0o440);
    ask_once(&rig).await;
    logged(&rig, "usage_log_failed").await;
    assert_eq!(rig.end(Signal::TERM).await.code(), Some(1));

    assert_eq!(billed(&rig), None);
    set_mode(0o640);
    append_printed_lines(&rig);
    assert_eq!(billed(&rig), Some(2));
}

#[tokio::test]
async fn a_log_that_is_mended_or_deleted_during_the_boot_gets_every_record() {
    let mut rig = on_a_full_disk(signing_often());
    ask_once(&rig).await;
    logged(&rig, "usage_log_failed").await;
    fs::remove_file(rig.path("usage.jsonl")).unwrap();
    logged(&rig, "usage_log_recovered").await;

    fs::remove_file(rig.path("usage.jsonl")).unwrap();
    ask_once(&rig).await;
    rig.stop(Signal::TERM).await;
    assert!(rig.log().contains("usage_log_replaced") && !rig.log().contains("{\"version\""));
    assert_eq!(billed(&rig), Some(2));
}

#[tokio::test]
async fn a_stopped_vault_is_logged_and_a_stop_without_it_exits_with_1() {
    let mut rig = Rig::new("timers.drain = '10ms'");
    let vault = rig.process("vault", None).unwrap();
    processes::send(vault, Signal::STOP);
    logged(&rig, "guest_silent").await;
    processes::send(vault, Signal::CONT);
    logged(&rig, "guest_recovered").await;

    let _running = stream(&rig.client(0), &endless()).await;
    until("the host sees the engine", || rig.status(0)["engine"] == "leased").await;
    processes::send(vault, Signal::STOP);
    assert_eq!(rig.end(Signal::TERM).await.code(), Some(1));
    let log = rig.log();
    assert!(log.contains("last statement for t0,") && log.contains("[usage_unsigned]"), "{log}");
}

#[tokio::test]
async fn a_vault_that_stops_during_the_drain_fails_the_stop_too() {
    let mut rig = Rig::new("timers.drain = '1h'");
    let running = stream(&rig.client(0), &endless()).await;
    ask_once(&rig).await;
    until("the host sees the engine", || rig.status(0)["engine"] == "leased").await;
    processes::send(rig.pid(), Signal::TERM);
    until("the guest has the order", || rig.process("router", None).is_none()).await;
    processes::send(rig.process("vault", None).unwrap(), Signal::STOP);
    drop(running);
    // It ignores SIGHUP by now, so this only waits.
    assert_eq!(rig.end(Signal::HUP).await.code(), Some(1));
    assert!(rig.log().contains("last statement for t0,"), "{}", rig.log());
}

#[tokio::test]
async fn a_second_signal_says_that_it_loses_usage() {
    let mut rig = Rig::new("timers.drain = '1h'");
    let _running = stream(&rig.client(0), &endless()).await;
    processes::send(rig.pid(), Signal::TERM);
    logged(&rig, "[stopping]").await;
    assert_eq!(rig.end(Signal::TERM).await.code(), Some(1));
    assert!(rig.log().contains("[usage_unsigned]"), "{}", rig.log());
}
