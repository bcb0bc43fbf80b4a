//! Valid requests queue or are refused, and never use up a cell's memory.

use std::fs;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::support::{Rig, direct::Direct, prompt, text, token_for, with};

const CELL_LIMIT: usize = 2 << 30;

/// About 900 KB.
fn large_enum() -> Value {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut word = |_| (0..32).map(|_| rng.lowercase()).collect::<String>();
    let schema = json!({"type": "string", "enum": (0..25_000).map(&mut word).collect::<Vec<_>>()});
    let format = json!({"type": "json_schema", "json_schema": {"name": "one", "schema": schema}});
    with(prompt("pick", 40), json!({"response_format": format, "ignore_eos": false}))
}

/// The most that the process has had resident.
fn peak_bytes(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[tokio::test]
async fn eighty_large_schemas_at_once_leave_the_cell_alive_and_another_users_stream_whole() {
    let rig = Rig::new("timers.cell_idle = '10m'");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let (ann, bob) = (token_for(&keys, "ann"), token_for(&keys, "bob"));
    let pid = rig.process("cell", Some(0)).unwrap();
    let before = peak_bytes(pid);
    assert_eq!(cell.chat(&bob, &large_enum()).await.status, 200);
    let each = peak_bytes(pid) - before;
    assert!(80 * each > CELL_LIMIT, "the control: all at once would not fit, at {each} bytes each");

    let long = with(prompt("go on", 3000), json!({"stream": true, "n": 4, "logprobs": false}));
    let stream = cell.connect().await.chat(&ann, &long).await;
    let stream = tokio::spawn(stream.into_body().collect());
    let mut requests = JoinSet::new();
    for (cell, bob, request) in vec![(cell.clone(), bob, large_enum()); 80] {
        requests.spawn(async move { cell.chat(&bob, &request).await.status });
    }
    let first = requests.join_next().await.unwrap().unwrap();
    assert_eq!([first, cell.chat(&ann, &prompt("hi", 1)).await.status], [200, 200]);
    assert!(requests.join_all().await.iter().all(|&status| status == 200));

    let stream = text(&stream.await.unwrap().unwrap().to_bytes());
    assert_eq!(stream.matches(r#""finish_reason":"length""#).count(), 4);
    assert!(stream.contains("data: [DONE]"));
    assert_eq!(rig.process("cell", Some(0)), Some(pid), "{}", rig.log());
    assert!(peak_bytes(pid) < CELL_LIMIT / 2, "{}", peak_bytes(pid));
}

#[tokio::test]
async fn many_choices_of_a_large_schema_leave_the_cell_alive() {
    let rig = Rig::new("timers.cell_idle = '10m'");
    let (cell, token) = (Direct::to(&rig, 0).await, token_for(&rig.keys(0), "bob"));
    let pid = rig.process("cell", Some(0));
    let answer = cell.chat(&token, &with(large_enum(), json!({"n": 128, "temperature": 1}))).await;
    assert_eq!(answer.status, 200, "{}", answer.body);
    assert_eq!(rig.process("cell", Some(0)), pid);
}
