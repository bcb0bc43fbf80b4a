//! Processes that die or hang are replaced, and only their own tenant notices.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Plan, Rig, ask, call, choices, endless, processes, prompt, stream, until};

#[tokio::test]
async fn fifty_kills_leave_a_neighbours_streams_identical_and_the_victim_recovers_each_time() {
    let rig = Rig::new("timers.max_backoff = '20ms'");
    let (victim, neighbour, request) =
        (rig.client(0), rig.client(1), prompt("a steady stream", 200));
    let expected = choices(stream(&neighbour, &request).await).await.unwrap();
    let recovered = ask(&victim, &prompt("still there?", 8)).await;

    let done = Arc::new(AtomicBool::new(false));
    let watching = tokio::spawn({
        let done = done.clone();
        async move {
            let mut streams = 0;
            while !done.load(Relaxed) {
                assert_eq!(choices(stream(&neighbour, &request).await).await.unwrap(), expected);
                streams += 1;
            }
            streams
        }
    });
    for role in ["engine", "cell"].repeat(25) {
        let doomed = stream(&victim, &endless()).await;
        processes::send(rig.process(role, Some(0)).unwrap(), Signal::KILL);
        let error = choices(doomed).await.unwrap_err().to_string();
        assert!(
            error.contains(if role == "engine" { "engine ended" } else { "connection" }),
            "{error}"
        );
        assert_eq!(ask(&victim, &prompt("still there?", 8)).await["choices"], recovered["choices"]);
    }
    done.store(true, Relaxed);
    assert!(watching.await.unwrap() > 0);
    assert!(
        rig.log().matches("of tenant t0 ended unexpectedly").count() >= 50
            && !rig.log().contains("tenant t1")
    );
}

#[tokio::test]
async fn a_hung_engine_or_cell_is_replaced() {
    let rig = Rig::from(Plan {
        settings: "timers.hang = '2s'".into(),
        tenants: vec![Some("wipe_delay = '1m'")],
        ..Plan::default()
    });
    let client = rig.client(0);
    ask(&client, &prompt("hi", 1)).await;
    processes::send(rig.process("engine", Some(0)).unwrap(), Signal::STOP);
    let (status, reply) = call(&client, &prompt("hi", 1)).await;
    assert_eq!((status, &reply["error"]["code"]), (503, &json!("engine_failed")));
    ask(&client, &prompt("hi", 1)).await;

    processes::send(rig.process("cell", Some(0)).unwrap(), Signal::STOP);
    ask(&client, &prompt("hi", 1)).await;
    for role in ["engine", "cell"] {
        until("the log says so", || {
            rig.log().contains(&format!("the {role} of tenant t0 stopped answering"))
        })
        .await;
    }
}

#[tokio::test]
async fn the_router_restarts_and_open_streams_go_on() {
    let rig = Rig::new("timers.hang = '3s'");
    let open = stream(&rig.client(0), &prompt("hi", 500)).await;
    let router = rig.process("router", None).unwrap();
    processes::send(router, Signal::KILL);
    until("the router ends", || !processes::is_alive(router)).await;
    ask(&rig.client(1), &prompt("hi", 1)).await;
    assert!(choices(open).await.is_ok());

    processes::send(rig.process("router", None).unwrap(), Signal::STOP);
    ask(&rig.client(1), &prompt("hi", 1)).await;
    until("the log says so", || rig.log().contains("the router stopped answering")).await;
}

#[tokio::test]
async fn a_stop_lets_a_running_request_finish() {
    let mut rig = Rig::new("");
    let open = stream(&rig.client(0), &prompt("hi", 300)).await;
    let (_, chunks) = tokio::join!(rig.stop(Signal::TERM), choices(open));
    assert_eq!(chunks.unwrap().last().unwrap()[0]["finish_reason"], "length");
}

#[tokio::test]
async fn tenants_take_turns_at_too_few_engines() {
    let plan = Plan {
        settings: "max_engines = 1\ntimers.engine_lease = '100ms'".into(),
        tenants: vec![Some(""); 3],
        ..Plan::default()
    };
    let rig = Rig::from(plan);
    // The first tenant always has work, so only the end of its lease lets the others in.
    let mut hogs = tokio::task::JoinSet::new();
    for client in vec![rig.client(0); 3] {
        hogs.spawn(async move {
            loop {
                ask(&client, &prompt("again", 100)).await;
            }
        });
    }
    until("the first has the engine", || rig.process("engine", Some(0)).is_some()).await;
    for tenant in [1, 2, 1, 2] {
        ask(&rig.client(tenant), &prompt("my turn", 4)).await;
    }
    assert!(
        hogs.try_join_next().is_none() && !rig.log().contains("of tenant"),
        "no request failed"
    );
}

#[tokio::test]
async fn a_brief_waiter_does_not_hold_up_a_busy_tenants_next_request() {
    let settings = "max_engines = 2\ntimers.engine_lease = '10ms'".into();
    let rig = Rig::from(Plan {
        settings,
        tenants: vec![Some("wipe_delay = '1m'"); 3],
        ..Plan::default()
    });
    let _busy = stream(&rig.client(0), &endless()).await;
    let engine = rig.process("engine", Some(0));
    for tenant in [1, 2, 0] {
        ask(&rig.client(tenant), &prompt("hi", 1)).await;
    }
    assert_eq!(rig.process("engine", Some(0)), engine);
}

#[tokio::test]
async fn a_stop_seals_what_a_request_that_cannot_finish_has_computed() {
    let mut rig = Rig::new("");
    let mut request = endless();
    request["n"] = 128.into();
    let open = stream(&rig.client(0), &request).await;
    let (_, chunks) = tokio::join!(rig.stop(Signal::TERM), choices(open));
    assert!(chunks.is_err() && !rig.stored().is_empty());
}

#[tokio::test]
async fn an_engine_that_outruns_its_lease_while_others_wait_is_ended() {
    let rig =
        Rig::new("max_engines = 1\ntimers.engine_lease = '10ms'\ntimers.engine_grace = '10ms'");
    let hog = stream(&rig.client(0), &endless()).await;
    ask(&rig.client(1), &prompt("my turn", 4)).await;
    assert!(choices(hog).await.is_err());
    until("the log says so", || rig.log().contains("the engine of tenant t0 outran its lease"))
        .await;
}
