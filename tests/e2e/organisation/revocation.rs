use rustix::process::Signal;

use super::*;
use crate::support::balancer::Balancer;

fn replica_of(organisation: &Organisation) -> Rig {
    let mut replica = organisation.rig.replica();
    replica.start();
    replica
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_member_is_cut_off_on_every_replica_and_after_a_restart_and_nobody_else_notices()
{
    let mut organisation = Organisation::new("timers.cell_idle = '1s'", &["ann", "bob"]);
    let mut replica = replica_of(&organisation);
    let balancer = Balancer::start([organisation.rig.port, replica.port]).await;
    let tokens = [
        organisation.token("0", "ann"),
        organisation.token("ann", "ann"),
        organisation.token("0", "bob"),
    ];
    let statuses = async |organisation: &Organisation, replica: &Rig| {
        let mut statuses = Vec::new();
        for (rig, user) in [
            (&organisation.rig, "ann"),
            (replica, "ann"),
            (&organisation.rig, "bob"),
            (replica, "bob"),
        ] {
            statuses.push(organisation.status_at(rig, user, user).await);
        }
        for token in &tokens {
            statuses.push(organisation.status_of_token("bob", token).await);
        }
        statuses
    };
    assert_eq!(statuses(&organisation, &replica).await, [200; 7], "the control");

    let long = with(prompt("on and on", 1500), json!({"logprobs": false}));
    let expected = choices(stream(&organisation.client("bob"), &long).await).await.unwrap();
    let hers = tokio::spawn(choices(stream(&organisation.client("ann"), &endless()).await));
    let paced = Options { clock: Some(std::time::Duration::from_millis(5)), ..Options::default() };
    let bob = Client::new(
        organisation.rig.endpoint(),
        organisation.keys("bob"),
        organisation.rig.policy(),
        paced,
    );
    let his = tokio::spawn(choices(stream(&bob, &long).await));
    let said = organisation.ok(&format!(
        "credential revoke {} --key 0.key --policy policy.toml --user ann",
        balancer.endpoint
    ));
    assert_eq!(said, "Access list 1 is in force on 2 replicas.\n");
    let refused = [401, 401, 200, 200, 401, 401, 200];
    assert_eq!(statuses(&organisation, &replica).await, refused);
    assert!(hers.await.unwrap().unwrap_err().to_string().contains("revoked"));
    assert_eq!(his.await.unwrap().unwrap(), expected);
    drop(bob);

    // The boot itself remembers, for its next cell.
    let stored = organisation.rig.stored().remove(0);
    let list = fs::read(&stored).unwrap();
    fs::remove_file(&stored).unwrap();
    until("the cell ends", || organisation.rig.process("cell", Some(0)).is_none()).await;
    assert_eq!(statuses(&organisation, &replica).await, refused);

    fs::write(&stored, list).unwrap();
    organisation.ok(&format!("key forget {}", organisation.target("0")));
    organisation.rig.restart().await;
    replica.stop(Signal::KILL).await;
    replica.start();
    assert_eq!(
        organisation.status_of_token("bob", &tokens[0]).await,
        if tokens[0].starts_with("anc1") { 503 } else { 401 }
    );
    assert_eq!(statuses(&organisation, &replica).await, refused);

    organisation.issue("ann", "member");
    assert_eq!(organisation.status("ann").await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_honest_client_brings_the_list_to_a_replica_that_missed_it_and_to_a_boot_that_is_denied_it()
 {
    let mut organisation = Organisation::new("", &["ann", "bob"]);
    let replica = replica_of(&organisation);
    let balancer = Balancer::start([organisation.rig.port; 2]).await;
    let bob = organisation.client_at("bob", balancer.endpoint.clone());
    let (heard, mut lists) = tokio::sync::mpsc::unbounded_channel();
    bob.on_notice(move |notice| {
        if let anchorite_client::Notice::AccessList(list) = notice {
            heard.send(list.number).unwrap();
        }
    });
    ask(&bob, &note()).await;
    organisation.revoke("--user ann");
    assert_eq!(organisation.status_at(&replica, "ann", "ann").await, 200, "the control");
    ask(&bob, &note()).await;
    assert_eq!(lists.recv().await, Some(1));
    organisation.ok(&format!("verify {}", organisation.target("bob")));

    organisation.rig.stop(Signal::TERM).await;
    balancer.steer([replica.port; 2]);
    ask(&bob, &note()).await;
    assert_eq!(organisation.status_at(&replica, "ann", "ann").await, 401);

    // This is the bound: the gain lasts until the first client that has seen the list.
    fs::remove_dir_all(organisation.rig.path("blocks")).unwrap();
    organisation.rig.start();
    assert_eq!(organisation.status("ann").await, 200);
    organisation.ok(&format!("verify {}", organisation.target("bob")));
    assert_eq!(organisation.status("ann").await, 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_gateway_s_lease_and_tokens_are_dead() {
    let organisation = Organisation::new("", &["ann"]);
    let id = organisation.issue("gateway", "gateway");
    let (keys, token) = (organisation.keys("gateway"), organisation.token("gateway", "bob"));
    let lend = async || {
        organisation
            .attested("gateway", &organisation.rig)
            .await
            .lend_key(&keys, Lease::default())
            .await
    };
    let is_leased = || {
        organisation
            .ok(&format!("key status {} --json", organisation.target("0")))
            .contains("\"leased\":true")
    };
    lend().await.unwrap();
    organisation.revoke("--user somebody");
    assert!(is_leased() && organisation.status_of_token("ann", &token).await == 200, "the control");

    organisation.revoke(&format!("--credential {id}"));
    assert!(!is_leased());
    assert_eq!(
        [organisation.status_of_token("ann", &token).await, refused_with(lend().await)],
        [401, 401]
    );
    assert_eq!(organisation.status("ann").await, 200);

    // Recovery: the tenant's id stays.
    organisation.ok(&format!("key rotate {}", organisation.target("0")));
    organisation.issue("gateway", "gateway");
    let renewed = organisation.keys("gateway");
    assert!(
        renewed.tenant_id() == keys.tenant_id()
            && renewed.kv_key().expose() != keys.kv_key().expose()
    );
    ask(&organisation.client("gateway"), &note()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_sealed_under_the_key_of_a_gateway_that_has_expired_by_the_user_s_clock() {
    let organisation = Organisation::new("", &["ann"]);
    organisation.ok(
        "credential issue --key 0.key --user gateway --role gateway --out gateway.key --ttl 1h",
    );
    let (rig, gateway) = (&organisation.rig, organisation.keys("gateway"));
    let mut cell = organisation.attested("gateway", rig).await;
    cell.lend_key(&gateway, Lease::default()).await.unwrap();
    let direct = Direct::trusting(&cell, rig.port);
    // To a member whose clock is two hours on, the cell's has been held back.
    for (ahead, text) in [(7200, "late ".repeat(100)), (0, "soon ".repeat(10))] {
        let issued = unix_now() + ahead;
        let grant = anchorite_protocol::Grant {
            user: "ann".into(),
            issued,
            expires: issued + 60,
            ..grant()
        };
        let token = anchorite_protocol::Token::sign(&organisation.keys("ann"), &grant);
        assert_eq!(direct.chat(token.expose(), &prompt(&text, 1)).await.status, 200);
    }
    let sealed = async || {
        organisation
            .attested("gateway", rig)
            .await
            .key_status(&gateway)
            .await
            .unwrap()
            .blocks
            .sealed
    };
    eventually("the control is sealed", async || (sealed().await > 0).then_some(())).await;
    until("the engine ends", || rig.process("engine", Some(0)).is_none()).await;
    assert!(sealed().await < 500 / 16);
}

#[tokio::test(flavor = "multi_thread")]
async fn all_that_is_older_can_be_revoked_and_neither_a_lost_file_nor_an_old_list_undoes_it() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    let token = organisation.token("0", "carol");
    organisation.revoke("--before 2020-01-01");
    assert_eq!(organisation.status("ann").await, 200, "the control");
    organisation.issue("bob", "member");
    let old = organisation.keys("bob").access_list().unwrap().clone();
    organisation.fails(
        &format!("credential revoke {} --before 2999-01-01", organisation.target("0")),
        "future",
    );
    organisation.revoke("--before now");
    organisation.issue("bob", "member");

    fs::remove_file(organisation.rig.path("0.key.access")).unwrap();
    until("the second is over", || {
        unix_now() >= organisation.keys("bob").credential().unwrap().issued
    })
    .await;
    organisation.revoke("--user dan");
    let mut cell = organisation.attested("bob", &organisation.rig).await;
    assert_eq!(
        cell.exchange_access_list(&organisation.keys("bob"), Some(&old)).await.unwrap().number,
        3
    );
    assert_eq!(
        [organisation.status("ann").await, organisation.status_of_token("bob", &token).await],
        [401, 401]
    );
    assert_eq!(organisation.status("bob").await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_is_signed_offline_is_delivered_by_a_member() {
    let mut organisation = Organisation::new("", &["ann", "bob"]);
    organisation.rig.stop(Signal::TERM).await;
    organisation.fails(
        &format!("credential revoke {} --user ann", organisation.target("0")),
        "0.key.access",
    );
    organisation.rig.start();
    assert_eq!(organisation.status("ann").await, 200);
    fs::copy(organisation.rig.path("0.key.access"), organisation.rig.path("bob.key.access"))
        .unwrap();
    organisation.ok(&format!("credential sync {}", organisation.target("bob")));
    assert_eq!(organisation.status("ann").await, 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_lists_that_were_signed_apart_are_merged_and_neither_undoes_the_other() {
    let mut organisation = Organisation::new("", &["ann", "bob", "carol"]);
    let [saved, carried] =
        ["0", "carol"].map(|it| organisation.rig.path(&format!("{it}.key.access")));
    organisation.revoke("--user ann");
    fs::remove_file(&saved).unwrap();
    organisation.rig.stop(Signal::TERM).await;
    organisation
        .fails(&format!("credential revoke {} --user bob", organisation.target("0")), "lacks");
    organisation.rig.start();
    fs::copy(&saved, &carried).unwrap();
    organisation
        .fails(&format!("credential sync {}", organisation.target("carol")), "signed apart");
    assert_eq!(fs::read(&carried).unwrap(), fs::read(&saved).unwrap());
    assert_eq!([organisation.status("ann").await, organisation.status("bob").await], [401, 200]);
    organisation.ok(&format!("credential sync {}", organisation.target("0")));
    assert_eq!([organisation.status("ann").await, organisation.status("bob").await], [401, 401]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_that_puts_the_clock_forward_cannot_keep_its_revocation_away() {
    let mut organisation = Organisation::new("", &["ann"]);
    organisation
        .ok("credential issue --key 0.key --user thief --role gateway --out thief.key --ttl 90d");
    organisation.rig.stop(Signal::TERM).await;
    organisation
        .fails(&format!("credential revoke {} --user thief", organisation.target("0")), "lacks");
    organisation.rig.start();
    let issued = unix_now() + 60 * 86400;
    let grant = anchorite_protocol::Grant { issued, expires: issued + 60, ..grant() };
    let token = anchorite_protocol::Token::sign(&organisation.keys("thief"), &grant);
    assert_eq!(organisation.status_of_token("thief", token.expose()).await, 200);
    assert_eq!(organisation.status("ann").await, 401, "the control");

    fs::copy(organisation.rig.path("0.key.access"), organisation.rig.path("ann.key.access"))
        .unwrap();
    organisation.ok(&format!("credential sync {}", organisation.target("ann")));
    assert_eq!(organisation.status("ann").await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_proxy_takes_a_list_that_is_put_beside_its_key() {
    let mut organisation = Organisation::new("", &["ann", "bob"]);
    organisation.rig.stop(Signal::TERM).await;
    organisation
        .fails(&format!("credential revoke {} --user ann", organisation.target("0")), "lacks");
    organisation.rig.start();
    let proxy = RunningProxy::start(&organisation.rig, &organisation.target("bob")).await;
    let ask = async || proxy.post(CHAT, &prompt("hi", 1)).send().await.unwrap().status().as_u16();
    assert_eq!([ask().await, organisation.status("ann").await], [200, 200]);
    fs::copy(organisation.rig.path("0.key.access"), organisation.rig.path("bob.key.access"))
        .unwrap();
    assert_eq!([ask().await, organisation.status("ann").await], [200, 401]);
}
