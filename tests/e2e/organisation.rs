//! A tenant as an organisation. With `SOFTHSM` set to its library, as in `tests/run organisation`,
//! each root is in that token.

mod gateway;
mod receipts;
mod revocation;
mod sign_on;

use std::{
    env, fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    process::{Command, Output, Stdio},
    sync::Arc,
};

use anchorite_client::{
    Attested, Call, Client, Endpoint, Error, Lease, Options, TenantKeys, Unverified,
};
use anchorite_protocol::{
    CREDENTIAL_HEADER, EXPORTER_LABEL, Hex, PROOF_HEADER, Proof, Purpose, random, usage::USERS_PATH,
};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};

use crate::support::{direct::Direct, proxy::RunningProxy, stand_in::StandIn, *};

/// An appliance with one tenant, whose root is `0.key`. The credential of NAME is `NAME.key`.
struct Organisation {
    rig: Rig,
}

impl Organisation {
    fn new(settings: &str, members: &[&str]) -> Self {
        let plan = Plan { settings: settings.into(), tenants: vec![Some("")], ..Plan::default() };
        let mut organisation = Self { rig: Rig::prepare(plan) };
        if let Ok(module) = env::var("SOFTHSM") {
            fs::remove_file(organisation.rig.path("0.key")).unwrap();
            let label = Hex(random::<8>());
            organisation.ok(&format!("keygen --out 0.key --pkcs11-module {module} --pkcs11-token test --pkcs11-key {label}"));
        }
        organisation.rig.start();
        members.iter().for_each(|user| drop(organisation.issue(user, "member")));
        organisation
    }

    /// A balancer in the test goes on running meanwhile.
    fn run(&self, arguments: &str) -> Output {
        tokio::task::block_in_place(|| anchorite(self.rig.folder.path(), arguments))
    }

    fn ok(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(output.status.success(), "{arguments}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    fn fails(&self, arguments: &str, cause: &str) {
        let output = self.run(arguments);
        let said = text(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{arguments}: {said}");
    }

    /// Returns the credential's id.
    fn issue(&self, user: &str, role: &str) -> String {
        let _ = fs::remove_file(self.rig.path(&format!("{user}.key")));
        let said = self.ok(&format!(
            "credential issue --key 0.key --user {user} --role {role} --out {user}.key"
        ));
        said.split_whitespace().nth(1).unwrap().into()
    }

    fn target(&self, key: &str) -> String {
        format!("{} --key {key}.key --policy policy.toml", self.rig.endpoint())
    }

    fn revoke(&self, what: &str) {
        self.ok(&format!("credential revoke {} {what}", self.target("0")));
    }

    fn token(&self, key: &str, user: &str) -> String {
        self.ok(&format!("token --key {key}.key --user {user} --ttl 1h")).trim().into()
    }

    /// From the one file, without the access list that may lie beside it.
    fn keys(&self, user: &str) -> TenantKeys {
        TenantKeys::from_file(&fs::read(self.rig.path(&format!("{user}.key"))).unwrap()).unwrap()
    }

    fn client(&self, user: &str) -> Arc<Client> {
        self.client_at(user, self.rig.endpoint())
    }

    fn client_at(&self, user: &str, endpoint: Endpoint) -> Arc<Client> {
        Client::new(endpoint, self.keys(user), self.rig.policy(), Options::default())
    }

    /// It has exchanged no lists, as a thief's client would not.
    async fn attested(&self, user: &str, rig: &Rig) -> Attested {
        let keys = self.keys(user);
        let connection = Unverified::connect(&rig.endpoint(), keys.tenant_id()).await.unwrap();
        connection.verify(&keys, &rig.policy()).await.unwrap()
    }

    /// The status of a request that the holder of a credential sends as `user`, bringing no list.
    async fn status_at(&self, rig: &Rig, holder: &str, user: &str) -> u16 {
        let (mut cell, call) =
            (self.attested(holder, rig).await, Call::post(CHAT, &prompt("hi", 1)));
        cell.send(&self.keys(holder), user, &call).await.unwrap().status().as_u16()
    }

    async fn status(&self, member: &str) -> u16 {
        self.status_at(&self.rig, member, member).await
    }

    /// `holder`'s credential only serves to learn the boot's CA.
    async fn status_of_token(&self, holder: &str, token: &str) -> u16 {
        let direct = Direct::trusting(&self.attested(holder, &self.rig).await, self.rig.port);
        direct.chat(token, &prompt("hi", 1)).await.status
    }
}

fn note() -> Value {
    prompt(&"the patient's note ".repeat(8), 2)
}

fn refused_with<T>(outcome: Result<T, Error>) -> u16 {
    match outcome {
        Err(Error::Status { status, .. }) => status,
        other => panic!("{:?}", other.map(drop)),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_root_issues_a_gateway_and_200_members_and_a_member_chats_with_only_its_own_file() {
    let organisation = Organisation::new("", &[]);
    organisation.issue("gateway", "gateway");
    let ids: std::collections::BTreeSet<_> =
        (0..200).map(|n| organisation.issue(&format!("staff{n}"), "member")).collect();
    assert_eq!(ids.len(), 200);
    let read = |name| fs::read_to_string(organisation.rig.path(name)).unwrap();
    assert_eq!(read("0.key").contains("identity"), env::var("SOFTHSM").is_err());
    let secrets = read("0.key");
    let secrets =
        secrets.lines().filter(|line| line.starts_with("identity") || line.starts_with("kv_key"));
    for secret in secrets.map(|line| line.split('"').nth(1).unwrap()) {
        assert!(!read("staff199.key").contains(secret));
    }
    assert!(read("gateway.key").contains("kv_key") && !read("staff199.key").contains("kv_key"));

    let laptop = tempfile::tempdir().unwrap();
    for name in ["staff199.key", "policy.toml"] {
        fs::copy(organisation.rig.path(name), laptop.path().join(name)).unwrap();
    }
    let target = organisation.target("staff199");
    assert!(anchorite(laptop.path(), &format!("verify {target}")).status.success());
    let mut chat = Command::new(PROGRAM);
    chat.current_dir(&laptop).args(format!("chat {target} --max-tokens 4").split(' '));
    let mut chat = chat
        .env_remove("ANCHORITE_PKCS11_PIN")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    assert!(chat.wait().unwrap().success());
    let used = organisation.ok(&format!("usage users {} --csv", organisation.target("gateway")));
    assert!(used.lines().nth(1).unwrap().starts_with("staff199,tiny,1,"), "{used}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_cannot_speak_as_another_issue_revoke_or_use_the_key_routes() {
    let organisation = Organisation::new("", &["ann"]);
    organisation.issue("gateway", "gateway");
    let (rig, target) = (&organisation.rig, organisation.target("ann"));
    // The cell refuses each, whatever the client. The gateway is the control.
    for (holder, expected) in [("ann", 403), ("gateway", 200)] {
        assert_eq!(organisation.status_at(rig, holder, "bob").await, expected);
        let (keys, attested) =
            (organisation.keys(holder), async || organisation.attested(holder, rig).await);
        for outcome in [
            attested().await.lend_key(&keys, Lease::default()).await,
            attested().await.key_status(&keys).await,
            attested().await.forget_key(&keys).await,
        ] {
            assert_eq!(if outcome.is_ok() { 200 } else { refused_with(outcome) }, expected);
        }
    }
    let other = TenantKeys::generate().root().unwrap().sign_list(Default::default(), 1).unwrap();
    let mut cell = organisation.attested("ann", rig).await;
    assert_eq!(
        refused_with(cell.exchange_access_list(&organisation.keys("ann"), Some(&other)).await),
        403
    );

    for holder in ["ann", "gateway"] {
        let target = organisation.target(holder);
        organisation.fails(
            &format!("credential issue --key {holder}.key --user bob --out bob.key"),
            "root key",
        );
        organisation.fails(&format!("credential revoke {target} --user bob"), "root key");
        organisation.fails(&format!("credential quota {target} --remove"), "root key");
        organisation.fails(&format!("key rotate {target}"), "root's file");
    }
    organisation.fails("token --key ann.key --user bob", "its own user");
    organisation.fails(&format!("chat {target} --user bob"), "its own user");
    organisation.fails(&format!("key forget {target}"), "a member's");
    assert_eq!(organisation.status_of_token("ann", &organisation.token("ann", "ann")).await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_credential_expires_and_only_a_gateway_in_force_moves_the_cell_s_clock() {
    let organisation = Organisation::new("", &["ann"]);
    organisation.issue("gateway", "gateway");
    for (user, ttl) in [("brief", "1s"), ("bob", "1h")] {
        organisation.ok(&format!(
            "credential issue --key 0.key --user {user} --out {user}.key --ttl {ttl}"
        ));
    }
    eventually("it expires", async || (organisation.status("brief").await == 401).then_some(()))
        .await;

    for (holder, expected) in [("ann", 200), ("gateway", 401)] {
        let issued = unix_now() + 86_400;
        let grant = anchorite_protocol::Grant {
            user: holder.into(),
            issued,
            expires: issued + 60,
            ..grant()
        };
        let token = anchorite_protocol::Token::sign(&organisation.keys(holder), &grant);
        assert_eq!(organisation.status_of_token("ann", token.expose()).await, 200);
        assert_eq!(organisation.status("bob").await, expected, "{holder}");
    }
    organisation.revoke("--user gateway");
    assert_eq!(organisation.status("bob").await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn users_who_send_the_same_note_share_no_cache_and_no_quota() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    let (ann, bob) = (organisation.client("ann"), organisation.client("bob"));
    assert_eq!([cached(&ask(&ann, &note()).await), cached(&ask(&bob, &note()).await)], [0, 0]);
    assert!(cached(&ask(&bob, &note()).await) > 0, "the control");

    for field in ["user", "safety_identifier"] {
        let by = async |name| {
            cached(&ask(&ann, &with(note(), json!({field: format!("{field} {name}")}))).await)
        };
        assert_eq!([by("carol").await, by("dan").await], [0, 0]);
        assert!(by("dan").await > 0);
    }

    let quota = |limits| {
        organisation.ok(&format!("credential quota {} {limits}", organisation.target("0")))
    };
    quota("--tokens-per-minute 10");
    for user in [&ann, &bob] {
        ask(user, &note()).await;
        let (status, refusal) = call(user, &note()).await;
        assert!(status == 429 && refusal.to_string().contains("this user"), "{refusal}");
    }
    quota("--user bob --requests-per-minute 1");
    assert_eq!(
        [call(&bob, &note()).await.0, call(&bob, &note()).await.0, call(&ann, &note()).await.0],
        [200, 429, 429]
    );
    quota("--remove");
    ask(&ann, &note()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tenant_sees_usage_by_user_across_cells_and_the_operator_sees_no_name() {
    let names = ["Zoe-a91f", "=Yan-77c2"];
    let mut organisation = Organisation::new("timers.cell_idle = '1s'", &names);
    let mut prompt_tokens = 0;
    for name in [names[0], names[1], names[1]] {
        prompt_tokens = ask(&organisation.client(name), &note()).await["usage"]["prompt_tokens"]
            .as_u64()
            .unwrap();
        until("the cell ends", || organisation.rig.process("cell", Some(0)).is_none()).await;
    }
    let rows = [
        format!("'{},tiny,2,{},0,4", names[1], 2 * prompt_tokens),
        format!("{},tiny,1,{prompt_tokens},0,2", names[0]),
    ];
    let shown = |key| organisation.ok(&format!("usage users {} --csv", organisation.target(key)));
    assert_eq!(shown("0").lines().skip(1).collect::<Vec<_>>(), rows);
    assert_eq!(shown(names[0]).lines().skip(1).collect::<Vec<_>>(), rows[1..]);

    let list_size =
        |organisation: &Organisation| fs::metadata(&organisation.rig.stored()[0]).unwrap().len();
    organisation.revoke(&format!("--user {}", names[0]));
    let with_one = list_size(&organisation);
    organisation.revoke(&Vec::from_iter((0..300).map(|n| format!("--user u{n}"))).join(" "));
    assert_eq!(list_size(&organisation), with_one);
    organisation.rig.stop(rustix::process::Signal::TERM).await;
    let host = organisation
        .rig
        .stored()
        .into_iter()
        .chain(["log", "usage.jsonl"].map(|it| organisation.rig.path(it)));
    let host = host.map(|path| text(&fs::read(path).unwrap())).collect::<String>();
    let list = fs::read_to_string(organisation.rig.path("0.key.access")).unwrap();
    let signature = &list[list.len() - 40..list.len() - 10];
    assert!(![names[0], names[1], signature].iter().any(|secret| host.contains(secret)));

    let bill = organisation.ok("usage check usage.jsonl --policy policy.toml --csv");
    let bill: Vec<Vec<_>> = bill.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(
        (bill.len(), bill[0][1], bill[1][1], bill[0][3], bill[1][3]),
        (2, "model", "tiny", "requests", "3")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_appliance_that_is_not_yet_verified_cannot_tell_two_members_apart() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    let impostor = StandIn::start(organisation.rig.public_key(0).tenant_id(), |_| {
        std::future::ready(String::new())
    })
    .await;
    let [ann, bob] = ["ann", "bob"].map(|user| organisation.keys(user));
    assert!(organisation.client_at("ann", impostor.endpoint.clone()).verify().await.is_err());
    let heard = impostor.heard();
    assert!(heard.contains(bob.pass().unwrap().text()), "the control");
    assert!(
        !heard.contains(ann.credential().unwrap().text())
            && !heard.contains(&ann.list_key().to_string())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_kv_key_can_come_from_a_command_and_an_open_key_file_is_warned_of() {
    let mut organisation = Organisation::new("", &[]);
    let path = organisation.rig.path("0.key");
    let file = fs::read_to_string(&path).unwrap().replace("version = 1", "version = 2");
    let held = file.lines().find(|line| line.starts_with("kv_key")).unwrap();
    fs::write(&path, file.replace(held, "kv_key_command = 'cat kms'")).unwrap();
    organisation.issue("gateway", "gateway");
    assert!(
        !fs::read_to_string(organisation.rig.path("gateway.key")).unwrap().contains("kv_key =")
    );
    let target = organisation.target("gateway");
    organisation.fails(&format!("chat {target}"), "command failed");

    for (kms, is_cached) in [(1, false), (1, true), (2, false)] {
        fs::write(organisation.rig.path("kms"), Hex([kms; 32]).to_string()).unwrap();
        let proxy =
            RunningProxy::start(&organisation.rig, &format!("{target} --host-storage")).await;
        let reply = proxy.post(CHAT, &note()).send().await.unwrap().bytes().await.unwrap();
        assert_eq!(cached(&serde_json::from_slice(&reply).unwrap()) > 0, is_cached);
        organisation.rig.restart().await;
    }

    let said = |mode| {
        fs::set_permissions(organisation.rig.path("gateway.key"), PermissionsExt::from_mode(mode))
            .unwrap();
        text(&organisation.run("credential show gateway.key").stderr)
    };
    assert_eq!(said(0o600), "");
    assert!(said(0o644).contains("warning: others can read gateway.key"));
    assert!(said(0o666).contains("error: others can write"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_who_reads_no_replies_is_sent_few_and_holds_up_nobody_else() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    let (ann, rig) = (organisation.keys("ann"), &organisation.rig);
    let cell = Direct::trusting(&organisation.attested("ann", rig).await, rig.port);
    let tls = cell.tls().await;
    let exporter = tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None).unwrap();
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let handshake = builder.initial_stream_window_size(1024).handshake(TokioIo::new(tls));
    let (mut http, driver) = handshake.await.unwrap();
    tokio::spawn(driver);
    let mut request = || {
        let proof = Proof::sign(&ann, Purpose::Key, &Hex(exporter), unix_now());
        let head = hyper::Request::get(format!("https://{}{USERS_PATH}", cell.name))
            .header(PROOF_HEADER, proof.to_string())
            .header(CREDENTIAL_HEADER, ann.credential().unwrap().text());
        tokio::spawn(http.send_request(head.body(String::new()).unwrap()))
    };
    let unread = [request().await, request().await].map(|it| it.unwrap().unwrap());
    let third = request();
    organisation.ok(&format!("usage users {}", organisation.target("bob")));
    assert!(!third.is_finished());
    drop(unread);
    assert_eq!(third.await.unwrap().unwrap().status(), 200);
}
