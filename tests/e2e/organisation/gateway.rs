use reqwest::{Certificate, Method, RequestBuilder};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::*;

/// `anchorite proxy` with TLS and a gateway's credential.
pub struct Gateway {
    proxy: RunningProxy,
    http: reqwest::Client,
}

/// Writes a new certificate, and returns a client that trusts it alone.
fn certify(rig: &Rig) -> reqwest::Client {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let pem = |kind, der| {
        format!(
            "-----BEGIN {kind}-----\r\n{}\r\n-----END {kind}-----\r\n",
            data_encoding::BASE64.encode(der)
        )
    };
    fs::write(rig.path("tls.crt"), pem("CERTIFICATE", made.cert.der())).unwrap();
    fs::write(rig.path("tls.key"), pem("PRIVATE KEY", made.signing_key.serialized_der())).unwrap();
    let root = Certificate::from_der(made.cert.der()).unwrap();
    reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap()
}

impl Gateway {
    pub async fn start(
        organisation: &Organisation,
        flags: &str,
        variables: &[(&str, &str)],
    ) -> Self {
        organisation.issue("gateway", "gateway");
        let (http, target) = (certify(&organisation.rig), organisation.target("gateway"));
        let arguments =
            format!("{target} --listen 127.0.0.1:0 --tls-cert tls.crt --tls-key tls.key {flags}");
        Self {
            proxy: RunningProxy::start_with(&organisation.rig, arguments.trim(), variables).await,
            http,
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("https://{}{path}", self.proxy.address))
    }

    pub fn post(&self, key: &str, request: &Value) -> RequestBuilder {
        self.request(Method::POST, CHAT).bearer_auth(key).body(request.to_string())
    }

    pub async fn call(&self, key: &str, request: &Value) -> (u16, Value) {
        let response = self.post(key, request).send().await.unwrap();
        (
            response.status().as_u16(),
            serde_json::from_slice(&response.bytes().await.unwrap()).unwrap(),
        )
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_takes_each_user_s_token_over_tls_and_follows_its_files() {
    let organisation = Organisation::new("", &["ann"]);
    let mut gateway = Gateway::start(&organisation, "", &[]).await;
    organisation.fails(
        &format!("proxy {} --listen 0.0.0.0:0", organisation.target("gateway")),
        "--tls-cert",
    );
    let (ann, bob) = (organisation.token("ann", "ann"), organisation.token("0", "bob"));
    for (token, is_cached) in [(&ann, false), (&bob, false), (&bob, true)] {
        assert_eq!(cached(&gateway.call(token, &note()).await.1) > 0, is_cached);
    }
    for key in ["", "guess", &token(&TenantKeys::generate())] {
        assert_eq!(gateway.call(key, &note()).await.0, 401);
    }
    assert_eq!(gateway.request(Method::GET, "/metrics").send().await.unwrap().status(), 404);
    organisation.revoke("--user ann");
    assert_eq!(
        [gateway.call(&ann, &note()).await.0, gateway.call(&bob, &note()).await.0],
        [401, 200]
    );

    organisation.revoke("--user gateway");
    eventually("the gateway is refused", async || {
        (gateway.call(&bob, &note()).await.0 == 401).then_some(())
    })
    .await;
    organisation.issue("gateway", "gateway");
    gateway.http = certify(&organisation.rig);
    assert_eq!(gateway.call(&bob, &note()).await.0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_s_page_shows_each_user_only_their_own_and_a_revoked_one_nothing() {
    let organisation = Organisation::new("", &["ann"]);
    let gateway = Gateway::start(&organisation, "", &[]).await;
    let (ann, bob) = (organisation.token("ann", "ann"), organisation.token("0", "bob"));
    for token in [&ann, &bob] {
        gateway.call(token, &note()).await;
    }
    let state = async |request: RequestBuilder| -> Result<(Vec<Value>, bool), u16> {
        let response = request.send().await.unwrap().error_for_status();
        let body = response.map_err(|it| it.status().unwrap().as_u16())?.bytes().await.unwrap();
        let state: Value = serde_json::from_slice(&body).unwrap();
        let users = state["usage"].as_array().unwrap().iter().map(|row| row["user"].clone());
        Ok((users.collect(), state["key"].get("blocks").is_some()))
    };
    let ask = |key: &str| gateway.request(Method::GET, "/page/state").bearer_auth(key);
    assert_eq!(state(ask(&ann)).await, Ok((vec![json!("ann")], false)));
    assert_eq!(state(ask("guess")).await, Err(401));
    let in_the_query = gateway.request(Method::GET, &format!("/page/state?key={ann}"));
    assert_eq!(state(in_the_query).await, Err(401));
    let receipt = gateway.request(Method::POST, "/page/receipt");
    assert_eq!(state(receipt.try_clone().unwrap()).await, Err(401));
    assert_eq!(
        state(receipt.bearer_auth(&ann).body(r#"{"request": "", "reply": "{}"}"#)).await,
        Err(400)
    );

    // The control: the tenant's own proxy shows all.
    let own = RunningProxy::start(&organisation.rig, &organisation.target("0")).await;
    let all = gateway.http.get(format!("http://{}/page/state", own.address));
    assert_eq!(
        state(all.bearer_auth(&own.api_key)).await,
        Ok((vec![json!("ann"), json!("bob")], true))
    );
    organisation.revoke("--user ann");
    assert_eq!(state(ask(&ann)).await, Err(401));
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_pages_of_named_origins_may_call() {
    let organisation = Organisation::new("", &["ann"]);
    let gateway = Gateway::start(&organisation, "--allow-origin https://chat.example", &[]).await;
    let token = organisation.token("ann", "ann");
    for (origin, status) in [("https://chat.example", 204), ("https://other.example", 403)] {
        let asking =
            gateway.request(Method::OPTIONS, CHAT).header("access-control-request-method", "POST");
        let asking = asking.header("access-control-request-headers", "authorization");
        let asked = asking.header("origin", origin).send().await.unwrap();
        let sent = gateway.post(&token, &note()).header("origin", origin).send().await.unwrap();
        assert_eq!(asked.status(), status);
        assert_eq!(asked.headers().contains_key("access-control-allow-headers"), status == 204);
        for response in [asked, sent] {
            let allowed = response.headers().get("access-control-allow-origin");
            assert_eq!(allowed.map(|it| it.to_str().unwrap()), (status == 204).then_some(origin));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_goes_through_https_proxy_unless_no_proxy_names_the_appliance() {
    let organisation = Organisation::new("", &["ann"]);
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), organisation.rig.port);
    let egress = format!("http://{}", listener.local_addr().unwrap());
    let (tell, mut asked) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            let (mut client, mut head) =
                (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while !head.ends_with("\r\n\r\n") {
                client.read_line(&mut head).await.unwrap();
            }
            tell.send(head).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut appliance = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut appliance).await
            });
        }
    });
    for (exempt, tunnels) in [("127.0.0.1", false), ("other.example", true)] {
        let gateway =
            Gateway::start(&organisation, "", &[("HTTPS_PROXY", &egress), ("NO_PROXY", exempt)])
                .await;
        assert_eq!(gateway.call(&organisation.token("ann", "ann"), &note()).await.0, 200);
        let connect = format!("CONNECT 127.0.0.1:{port} ");
        assert_eq!(asked.try_recv().is_ok_and(|head| head.starts_with(&connect)), tunnels);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_limits_an_adapter_to_some_users_and_a_member_can_bring_its_own() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    anchorite_loader::testing::tiny_adapter(4, 1).write(organisation.rig.path("tuned")).unwrap();
    let flags = "--adapter legal=tuned --adapter-users legal=ann,cy";
    let gateway = Gateway::start(&organisation, flags, &[]).await;
    let request = with(note(), json!({"model": "legal"}));
    let path = format!("/v1/adapters/{}/chat/completions", organisation.ok("digest tuned").trim());
    for (user, status) in [("ann", 200), ("bob", 403)] {
        let token = organisation.token(user, user);
        assert_eq!(gateway.call(&token, &request).await.0, status);
        let listed = gateway.request(Method::GET, "/v1/models").bearer_auth(&token).send();
        assert_eq!(listed.await.unwrap().text().await.unwrap().contains("legal"), status == 200);
        let by_digest =
            gateway.request(Method::POST, &path).bearer_auth(&token).body(note().to_string());
        assert_eq!(by_digest.send().await.unwrap().status(), 400);
    }
    let own = RunningProxy::start(
        &organisation.rig,
        &format!("{} --adapter legal=tuned", organisation.target("bob")),
    )
    .await;
    assert_eq!(own.post(CHAT, &request).send().await.unwrap().status(), 200);
}
