//! What release 408b9cb wrote opens whole. `tests/compat/README.md` says how it was recorded.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anchorite_client::{Client, Lease, Options, Policy, TenantKeys, Unverified};
use anchorite_protocol::{Claims, Grant, Token};
use anchorite_verify::SignedRelease;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{PROGRAM, anchorite, ask, cached, direct::Direct, text};

const BOOTS: [&str; 3] = ["snp", "tdx", "gpu"];

/// A copy of the release's files, since a boot writes among them.
struct Vectors {
    root: TempDir,
    server: Option<Child>,
}

impl Vectors {
    fn copy() -> Self {
        let root = TempDir::new().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compat/.");
        assert!(
            Command::new("cp").arg("-r").args([&source, root.path()]).status().unwrap().success()
        );
        Self { root, server: None }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("408b9cb").join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    fn keys(&self) -> TenantKeys {
        TenantKeys::from_file(self.read("tenant.key").as_bytes()).unwrap()
    }

    fn run(&self, arguments: &str) -> String {
        let output = anchorite(&self.path(""), arguments);
        let printed = text(&output.stdout);
        assert!(output.status.success(), "{arguments}: {printed}{}", text(&output.stderr));
        printed
    }

    fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    /// Certificates and collateral expire.
    fn as_recorded(&self, boot: &str) -> String {
        format!("--policy {boot}.policy.toml --at {}", self.read("recorded-at.txt").trim())
    }

    /// Returns the appliance's address.
    fn serve(&mut self, boot: &str) -> String {
        let mut command = Command::new(PROGRAM);
        command.args(["serve", "--config", &format!("{boot}.toml"), "--json"]);
        command.current_dir(self.path("")).stdout(Stdio::piped()).stderr(Stdio::null());
        let server = self.server.insert(command.spawn().unwrap());
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next();
        let ready: Value = serde_json::from_str(&line.expect("it starts").unwrap()).unwrap();
        ready["endpoint"].as_str().unwrap().into()
    }

    fn policy(&self, boot: &str) -> Policy {
        Policy::from_file(self.read(&format!("{boot}.policy.toml")).as_bytes()).unwrap()
    }

    /// Sends the recorded request, with the key lent as the recorded proxy lent it.
    async fn ask(&self, boot: &str, address: &str) -> Value {
        let lease = Lease { host_storage: true, ..Lease::default() };
        let options = Options { lease, ..Options::default() };
        let client = Client::new(address.parse().unwrap(), self.keys(), self.policy(boot), options);
        ask(&client, &self.json("request.json")).await
    }
}

impl Drop for Vectors {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            let _ = (server.kill(), server.wait());
        }
    }
}

/// Every field of `old` is in `new`, with a value that `same` accepts.
#[track_caller]
fn assert_keeps(new: &Value, old: &Value, same: fn(&Value, &Value) -> bool) {
    match old {
        Value::Object(fields) => {
            for (name, value) in fields {
                let kept = new.get(name).unwrap_or_else(|| panic!("no `{name}` in {new}"));
                assert_keeps(kept, value, same);
            }
        }
        _ => assert!(same(new, old), "{new} was {old}"),
    }
}

fn same_type(new: &Value, old: &Value) -> bool {
    std::mem::discriminant(new) == std::mem::discriminant(old)
}

#[test]
fn a_released_key_file_gives_the_same_id_token_and_file() {
    let vectors = Vectors::copy();
    let (keys, token) = (vectors.keys(), vectors.read("token.txt"));
    let printed = format!("public key: {}\ntenant id:  {}\n", keys.public_key(), keys.tenant_id());
    assert_eq!(printed, vectors.read("tenant.txt"));
    assert_eq!(*keys.expose_file(), vectors.read("tenant.key"));
    let grant = Grant::open(token.trim(), &keys.public_key()).unwrap();
    assert_eq!(Token::sign(&keys, &grant).expose(), token.trim());
}

#[test]
fn a_model_keeps_its_released_digests() {
    let vectors = Vectors::copy();
    for precision in ["bf16", "q8", "q4"] {
        let digest = vectors.run(&format!("digest ../model --precision {precision}"));
        assert_eq!(digest, vectors.read(&format!("{precision}.digest.txt")));
    }
}

#[test]
fn a_released_publisher_key_signs_the_same_release() {
    let vectors = Vectors::copy();
    let signed = vectors.read("release.toml");
    let measurement = SignedRelease::from_file(signed.as_bytes()).unwrap().release.snp[0];
    let sign = "image sign --key publisher.key --release 7 --expires 2126-01-01 --measurement";
    assert_eq!(vectors.run(&format!("{sign} {measurement}")).trim(), signed.trim());
}

#[test]
fn released_evidence_and_claims_verify() {
    let vectors = Vectors::copy();
    for boot in BOOTS {
        let check = format!("evidence check {boot}.evidence {}", vectors.as_recorded(boot));
        let (verdict, recorded) =
            (vectors.run_json(&check), vectors.json(&format!("{boot}.verdict.json")));
        assert_keeps(&verdict["claims"], &recorded["claims"], Value::eq);
        let signed = &vectors.json(&format!("{boot}.evidence/connection.json"))["claims"];
        let claims: Claims = serde_json::from_str(signed.as_str().unwrap()).unwrap();
        assert_eq!(*signed, serde_json::to_string(&claims).unwrap());
    }
    for made_by in ["init", "publisher"] {
        vectors.run(&format!("evidence check snp.evidence {}", vectors.as_recorded(made_by)));
    }
}

#[test]
fn released_receipts_verify_with_their_texts_and_no_others() {
    let vectors = Vectors::copy();
    for boot in BOOTS {
        let files = fs::read_dir(vectors.path(&format!("{boot}.receipts"))).unwrap();
        let names: Vec<_> = files
            .filter_map(|file| Some(file.ok()?.path().to_str()?.strip_suffix(".json")?.to_owned()))
            .collect();
        assert_eq!(names.len(), 2, "a whole reply and a streamed one");
        let check = |name: &str, reply: &str| {
            let texts = format!("--request {name}.request --reply {reply}.reply");
            format!("receipt check {name}.json {texts} {}", vectors.as_recorded(boot))
        };
        names.iter().for_each(|name| drop(vectors.run(&check(name, name))));
        assert!(!anchorite(&vectors.path(""), &check(&names[0], &names[1])).status.success());
    }
}

#[test]
fn released_usage_logs_give_the_same_bills() {
    let vectors = Vectors::copy();
    for boot in BOOTS {
        let check =
            format!("usage check {boot}.usage.jsonl --closed {}", vectors.as_recorded(boot));
        let recorded = vectors.json(&format!("{boot}.bill.json"));
        assert_eq!(recorded["tenants"].as_object().unwrap().len(), 1);
        assert_keeps(&vectors.run_json(&check), &recorded, Value::eq);
    }
}

#[tokio::test]
async fn released_configs_start_and_their_policies_tokens_and_sealed_blocks_work() {
    for boot in BOOTS {
        let mut vectors = Vectors::copy();
        let address = vectors.serve(boot);
        let reply = vectors.ask(boot, &address).await;
        let prompt_tokens = reply["usage"]["prompt_tokens"].as_u64().unwrap();
        assert_eq!(cached(&reply), (prompt_tokens - 1) / 16 * 16, "{boot}");
        let recorded = vectors.read(&format!("{boot}.reply.txt"));
        assert_eq!(reply["choices"][0]["message"]["content"], recorded);

        let (keys, endpoint) = (vectors.keys(), address.parse().unwrap());
        let cell = Unverified::connect(&endpoint, keys.tenant_id()).await.unwrap();
        let cell = cell.verify(&keys, &vectors.policy(boot)).await.unwrap();
        let port = address.rsplit(':').next().unwrap().parse().unwrap();
        let (token, request) = (vectors.read("token.txt"), vectors.json("request.json"));
        assert_eq!(Direct::trusting(&cell, port).chat(token.trim(), &request).await.status, 200);

        let verify = format!("verify {address} --key tenant.key --policy {boot}.policy.toml");
        let recorded = vectors.json(&format!("{boot}.verdict.json"));
        assert_keeps(&vectors.run_json(&verify), &recorded, same_type);
        let status = vectors.run_json(&format!("status --config {boot}.toml"));
        let recorded = vectors.json(&format!("{boot}.status.json"));
        assert_keeps(&status, &recorded, same_type);
        assert_keeps(&status["tenants"][0], &recorded["tenants"][0], same_type);
    }
}

#[tokio::test]
async fn control_without_the_released_blocks_nothing_is_cached() {
    let mut vectors = Vectors::copy();
    fs::remove_dir_all(vectors.path("blocks")).unwrap();
    let address = vectors.serve("snp");
    assert_eq!(cached(&vectors.ask("snp", &address).await), 0);
}
