use std::{
    io::{BufRead, BufReader},
    process::Child,
};

use super::{gateway::Gateway, *};

const AUDIENCE: &str = "urn:anchorite:llm";

/// `tests/clients/oidc_provider.mjs`, with a new signing key each time that it starts.
struct Provider {
    process: Child,
    issuer: String,
}

impl Provider {
    fn start(port: &str) -> Self {
        let script = env::var("OIDC_PROVIDER").unwrap();
        let mut process =
            Command::new("node").args([&script, port]).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines =
            BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        Self { issuer: lines.find(|line| line.starts_with("http")).unwrap(), process }
    }

    async fn token(&self, user: &str, resource: &str) -> String {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = http.post(format!("{}/token", self.issuer)).basic_auth(user, Some("secret"));
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let response = request
            .body(format!("grant_type=client_credentials&resource={resource}"))
            .send()
            .await
            .unwrap();
        let answer: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
        answer["access_token"].as_str().unwrap_or_else(|| panic!("{answer}")).into()
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs oidc-provider"]
async fn a_gateway_takes_only_good_access_tokens_and_follows_the_issuer_s_keys() {
    let (organisation, provider) = (Organisation::new("", &[]), Provider::start("0"));
    let flags =
        format!("--oidc-issuer {} --oidc-audience {AUDIENCE} --oidc-group staff", provider.issuer);
    let gateway = Gateway::start(&organisation, &flags, &[]).await;
    let refusal = async |token: &str| {
        let (status, reply) = gateway.call(token, &note()).await;
        format!("{status} {}", reply["error"]["message"].as_str().unwrap_or_default())
    };
    let (ann, bob) = (provider.token("ann", AUDIENCE).await, provider.token("bob", AUDIENCE).await);
    for (token, is_cached) in [(&ann, false), (&bob, false), (&bob, true)] {
        assert_eq!(cached(&gateway.call(token, &note()).await.1) > 0, is_cached);
    }
    let used = organisation.ok(&format!("usage users {} --csv", organisation.target("gateway")));
    assert!(used.contains("\nann,tiny,1,") && used.contains("\nbob,tiny,2,"), "{used}");

    let brief = provider.token("ann", &format!("{AUDIENCE}:brief")).await;
    eventually("it expires", async || {
        (refusal(&brief).await == "401 the access token has expired").then_some(())
    })
    .await;
    assert_eq!(
        refusal(&provider.token("ann", "urn:other").await).await,
        "401 the access token is for another audience"
    );
    assert!(
        refusal(&provider.token("guest", AUDIENCE).await)
            .await
            .starts_with("403 the user is in no group")
    );
    let none = data_encoding::BASE64URL_NOPAD.encode(br#"{"alg":"none"}"#);
    let unsigned = format!("{none}.{}.", ann.split('.').nth(1).unwrap());
    assert!(refusal(&unsigned).await.starts_with("401 the API key is neither"));

    organisation.revoke("--user ann");
    assert!(refusal(&ann).await.starts_with("401 the tenant has revoked"));
    assert_eq!(refusal(&bob).await, "200 ");

    let port = provider.issuer.rsplit(':').next().unwrap().to_owned();
    drop(provider);
    let rotated = Provider::start(&port);
    assert_eq!(refusal(&rotated.token("bob", AUDIENCE).await).await, "200 ");
    assert!(refusal(&bob).await.contains("not signed by any of the issuer's keys"));
    let log = fs::read_to_string(organisation.rig.path("proxy.log")).unwrap();
    assert!(log.contains("invalid_api_key") && !log.contains(&bob[..40]) && !log.contains("guest"));
}
