//! Only what a tenant signs opens its cell, and the operator cannot change what was claimed.

use std::fs;

use anchorite_client::{Error, TenantKeys};
use anchorite_protocol::{Grant, Hex, Isolation, KEY_PATH, PROOF_HEADER, Proof, Purpose, Token};

use crate::support::{
    Plan, Rig, anchorite, ask, direct::Direct, eventually, grant, prompt, text, token, unix_now,
    until,
};

#[tokio::test]
async fn a_token_opens_its_own_tenants_cell_and_no_other() {
    let rig = Rig::new("");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let made = text(&anchorite(rig.folder.path(), "token --key 0.key --user ann --ttl 1h").stdout);
    assert_eq!(cell.chat(made.trim(), &prompt("hi", 1)).await.status, 200);

    // All that the operator has is the public key, the id and the config.
    let public = keys.public_key().to_string();
    let from_public = format!("version = 1\nidentity = '{public}'\nkv_key = '{public}'");
    let signed = |grant| Token::sign(&keys, &grant).expose().to_owned();
    for (credential, reason) in [
        (token(&rig.keys(1)), "not signed by this tenant"),
        (
            token(&TenantKeys::from_file(from_public.as_bytes()).unwrap()),
            "not signed by this tenant",
        ),
        (public, "not an Anchorite token"),
        (keys.tenant_id().to_string(), "not an Anchorite token"),
        (signed(Grant { expires: unix_now() - 1, ..grant() }), "expired"),
        (signed(Grant { isolation: vec![Isolation::Dedicated], ..grant() }), "isolation level"),
        (signed(Grant { boot: Some(Hex([0; 32])), ..grant() }), "another boot"),
    ] {
        let answer = cell.chat(&credential, &prompt("hi", 1)).await;
        assert!(answer.status == 401 && answer.body.contains(reason), "{reason}: {}", answer.body);
    }
}

#[tokio::test]
async fn the_operator_cannot_pair_a_tenants_id_with_its_own_key() {
    let mut rig = Rig::from(Plan { tenants: vec![Some(""), None], ..Plan::default() });
    let (victim, operator) = (rig.keys(0), rig.keys(1));
    let config = fs::read_to_string(rig.path("anchorite.toml")).unwrap();
    let swapped =
        config.replace(&victim.public_key().to_string(), &operator.public_key().to_string());
    fs::write(rig.path("paired.toml"), format!("{swapped}id = '{}'\n", victim.tenant_id()))
        .unwrap();
    assert!(
        text(&anchorite(rig.folder.path(), "serve --config paired.toml").stderr)
            .contains("unknown key `id`")
    );

    // The roster has no place for an id, so the operator's key gets a cell under an id of its own.
    rig.plan.tenants = vec![None, Some("")];
    rig.reload().await;
    assert!(matches!(rig.attested(0).await, Err(Error::UnknownTenant(_))));
    assert_eq!(rig.attested(1).await.unwrap().boot().claims().tenant, operator.tenant_id());
}

#[tokio::test]
async fn claims_are_frozen_for_the_boot_even_across_remove_and_add() {
    let mut rig = Rig::new("");
    let before = rig.attested(0).await.unwrap().boot().claims().clone();
    rig.plan.tenants[0] = None;
    rig.reload().await;
    until("the removed tenant's cell ends", || rig.process("cell", Some(0)).is_none()).await;

    for (tries, other_claims) in
        (1..).zip(["wipe_delay = '1m'", "traffic_shaping = 'none'", "isolation = 'pooled'"])
    {
        rig.plan.tenants[0] = Some(other_claims);
        rig.reload().await;
        assert_eq!(rig.log().matches("tenant `t0` is refused: its isolation").count(), tries);
        assert!(matches!(rig.attested(0).await, Err(Error::UnknownTenant(_))));
    }
    rig.plan.tenants[0] = Some("quota.weight = 3");
    rig.reload().await;
    let after = rig.attested(0).await.unwrap().boot().claims().clone();
    assert_eq!(anchorite_protocol::Claims { cell_key: before.cell_key, ..after }, before);

    rig.plan.tenants[0] = Some("wipe_delay = '1m'");
    rig.restart().await;
    assert_eq!(rig.attested(0).await.unwrap().boot().claims().wipe_delay_ms, 60_000);
}

#[tokio::test]
async fn a_dedicated_boot_never_admits_a_second_tenant() {
    let mut rig =
        Rig::from(Plan { tenants: vec![Some("isolation = 'dedicated'"), None], ..Plan::default() });
    assert_eq!(rig.attested(0).await.unwrap().boot().claims().isolation, Isolation::Dedicated);
    rig.plan.tenants = vec![None, Some("")];
    rig.reload().await;
    assert!(rig.log().contains("tenant `t1` is refused: a dedicated tenant"));
    assert!(matches!(rig.attested(1).await, Err(Error::UnknownTenant(_))));

    rig.restart().await;
    rig.plan.tenants = vec![Some("isolation = 'dedicated'"), None];
    rig.reload().await;
    assert!(rig.log().contains("tenant `t0` is refused: a dedicated tenant"));
}

#[tokio::test]
async fn the_key_routes_need_the_identitys_signature_over_this_connection() {
    let rig = Rig::new("");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let other_connection = cell.connect().await.exporter;
    let sign = |keys: &TenantKeys, purpose, exporter| {
        (PROOF_HEADER, Proof::sign(keys, purpose, &exporter, unix_now()).to_string())
    };
    for (case, expected) in [401, 401, 401, 401, 200].into_iter().enumerate() {
        for method in ["GET", "DELETE", "PUT"] {
            let mut connection = cell.connect().await;
            let (name, value) = match case {
                0 => ("authorization", format!("Bearer {}", token(&keys))),
                1 => sign(&keys, Purpose::Attest, connection.exporter),
                2 => sign(&keys, Purpose::Key, other_connection),
                3 => sign(&rig.keys(1), Purpose::Key, connection.exporter),
                _ => sign(&keys, Purpose::Key, connection.exporter),
            };
            let lease = format!(
                r#"{{"key": "{}", "ttl_seconds": 9, "host_storage": false}}"#,
                Hex([1; 32])
            );
            assert_eq!(
                connection.send(method, KEY_PATH, &[(name, &value)], lease).await.status,
                expected,
                "{case} {method}"
            );
        }
    }
}

#[tokio::test]
async fn a_cells_clock_never_falls_below_a_time_that_its_tenant_signed() {
    let rig = Rig::new("timers.cell_idle = '100ms'");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let good_today = token(&keys);
    assert_eq!(cell.chat(&good_today, &prompt("hi", 1)).await.status, 200);

    // To the cell, this looks like a host that keeps its clock a day behind.
    let issued = unix_now() + 86_400;
    let tomorrow = Token::sign(&keys, &Grant { issued, expires: issued + 600, ..grant() });
    assert_eq!(cell.chat(tomorrow.expose(), &prompt("hi", 1)).await.status, 200);
    eventually("the cell ends", async || rig.process("cell", Some(0)).is_none().then_some(()))
        .await;
    assert!(cell.chat(&good_today, &prompt("hi", 1)).await.body.contains("expired"));
    ask(&rig.client(1), &prompt("another tenant's clock is its own", 1)).await;
}
