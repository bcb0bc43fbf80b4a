//! The `pooled` level, and engines that read the weights in step.

use anchorite_client::Error;
use rustix::process::Signal;
use tokio::task::JoinSet;

use crate::support::{
    Plan, Rig, anchorite, ask, cached, choices, direct::Direct, endless, processes, prompt, stream,
    text, token, until,
};

const POOLED: Option<&str> = Some("isolation = 'pooled'");

#[tokio::test]
async fn the_tenant_must_opt_in_too_and_is_told_that_the_engine_is_shared() {
    let rig = Rig::from(Plan { tenants: vec![POOLED], ..Plan::default() });
    assert!(matches!(rig.attested(0).await, Err(Error::Refused(_))));
    rig.accept_pooled();
    assert!(
        text(&anchorite(rig.folder.path(), &format!("verify {}", rig.target(0))).stdout)
            .contains("the engine is SHARED")
    );

    let cell = Direct::to(&rig, 0).await;
    assert_eq!(cell.chat(&token(&rig.keys(0)), &prompt("hi", 1)).await.status, 401);
    let opted_in =
        text(&anchorite(rig.folder.path(), "token --key 0.key --isolation pooled").stdout);
    assert_eq!(cell.chat(opted_in.trim(), &prompt("hi", 1)).await.status, 200);
}

#[tokio::test]
async fn pooled_tenants_share_one_engine_but_no_cache_and_others_keep_their_own() {
    let rig = Rig::from(Plan { tenants: vec![POOLED, POOLED, Some("")], ..Plan::default() });
    rig.accept_pooled();
    let mut streams = Vec::new();
    for tenant in 0..3 {
        streams.push(stream(&rig.client(tenant), &endless()).await);
    }
    let engines = [None, Some(0), Some(1), Some(2)].map(|tenant| rig.process("engine", tenant));
    assert_eq!(engines.map(|engine| engine.is_some()), [true, false, false, true]);

    let request = prompt(&"a shared secret ".repeat(10), 8);
    let first = ask(&rig.client(0), &request).await;
    for (tenant, is_cached) in [(0, true), (1, false), (2, false)] {
        let reply = ask(&rig.client(tenant), &request).await;
        assert_eq!((cached(&reply) > 0, &reply["choices"]), (is_cached, &first["choices"]));
    }

    processes::send(rig.process("cell", Some(0)).unwrap(), Signal::KILL);
    ask(&rig.client(1), &request).await;
    assert_eq!(
        rig.process("engine", None),
        engines[0],
        "a cell's death leaves the engine to the others"
    );
    processes::send(engines[0].unwrap(), Signal::KILL);
    assert!(choices(streams.remove(1)).await.is_err());
    ask(&rig.client(1), &request).await;
    until("the idle engine ends", || rig.process("engine", None).is_none()).await;
}

#[tokio::test]
async fn answers_are_the_same_alone_in_step_pooled_and_with_too_few_lanes() {
    let request = |tenant: usize| prompt(&"word ".repeat(5 * tenant + 1), 150);
    let mut expected = Vec::new();
    for (settings, level) in [
        ("max_engines = 1", Some("")),
        ("threads = 2", Some("")),
        ("", POOLED),
        ("max_pooled = 2", POOLED),
    ] {
        let rig = Rig::from(Plan {
            settings: settings.into(),
            tenants: vec![level; 6],
            ..Plan::default()
        });
        rig.accept_pooled();
        let mut together = JoinSet::new();
        for (tenant, client) in (0..6).map(|tenant| (tenant, rig.client(tenant))) {
            together.spawn(async move {
                (tenant, ask(&client, &request(tenant)).await["choices"].to_string())
            });
        }
        let mut answers = together.join_all().await;
        answers.sort();
        if expected.is_empty() {
            expected = answers.clone();
        }
        assert!(answers == expected && !rig.log().contains("of tenant"), "{settings} {level:?}");
    }
}
