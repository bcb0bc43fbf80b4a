//! The one-off commands, beside a running proxy and without an appliance.

use std::{net::TcpListener, thread, time::Duration};

use anchorite_client::Lease;

use super::{chat, key_status, proxy_log};
use crate::support::{Plan, Rig, anchorite, eventually, proxy::RunningProxy, text};

#[tokio::test]
async fn no_one_off_command_turns_host_storage_off_or_shortens_the_lease() {
    let rig = Rig::new("");
    let run = |command: &str| {
        let output = anchorite(rig.folder.path(), &format!("{command} {}", rig.target(0)));
        assert!(output.status.success(), "{output:?}");
        text(&output.stderr)
    };
    run("chat");
    let alone = key_status(&rig).await;
    assert!(alone.leased && !alone.host_storage);

    let lease = Lease { ttl: Duration::from_secs(3600), host_storage: true };
    rig.attested(0).await.unwrap().lend_key(&rig.keys(0), lease).await.unwrap();
    for command in ["chat", "verify", "key status", "key rotate"] {
        assert_eq!(run(command).contains("host storage on"), command == "chat");
        let status = key_status(&rig).await;
        assert!(status.host_storage && status.expires_in_seconds > Some(3000), "{command}");
    }

    // The control: a proxy sets its own terms.
    let _proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    let status = key_status(&rig).await;
    assert!(!status.host_storage && status.expires_in_seconds <= Some(300));
    assert!(proxy_log(&rig).contains("turned host storage off"));
    assert!(run("chat --host-storage").contains("turned host storage on"));
}

#[tokio::test]
async fn rotate_writes_the_new_key_although_no_appliance_answers() {
    let rig = Rig::prepare(Plan::default());
    let before = rig.keys(0);
    let hangs_up = TcpListener::bind("127.0.0.1:0").unwrap();
    let target = format!("{} --key 0.key", hangs_up.local_addr().unwrap());
    thread::spawn(move || hangs_up.incoming().for_each(drop));
    for (verb, said, is_rotated) in
        [("forget", "nothing was wiped", false), ("rotate", "has a new KV key", true)]
    {
        let output = anchorite(rig.folder.path(), &format!("key {verb} {target}"));
        assert!(output.status.code() == Some(1) && text(&output.stderr).contains(said));
        assert_eq!(rig.keys(0).kv_key().expose() != before.kv_key().expose(), is_rotated);
    }
    assert_eq!(rig.keys(0).tenant_id(), before.tenant_id());
}

#[tokio::test]
async fn a_suspended_tenant_is_told_that_it_may_be() {
    let mut rig = Rig::new("");
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    rig.plan.tenants[0] = Some("suspended = true");
    rig.reload().await;
    eventually("it is refused", async || (chat(&proxy).await != "ok").then_some(())).await;
    assert_eq!(chat(&proxy).await, "tenant_not_served");
    let verify = anchorite(rig.folder.path(), &format!("verify {}", rig.target(0)));
    for said in [proxy_log(&rig), text(&verify.stderr)] {
        assert!(said.contains("or has suspended it"), "{said}");
    }
}
