//! One connection, before and after verification. Only this file can make an [`Attested`].

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anchorite_protocol::{
    ATTEST_PATH, AttestRequest, Binding, CLOCK_HEADER, Claims, Grant, Hex, KEY_PATH, KeyLease,
    KeyStatus, MAX_BODY_BYTES, PROOF_HEADER, Proof, Purpose, TenantId, TenantKeys, Token, random,
    sha256,
};
use anchorite_verify::{Appraisal, Attestation, Expected, MAX_ATTESTATION_BYTES, Policy, Verified};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, Response,
    body::Incoming,
    client::conn::http1::{self, SendRequest},
    header,
    http::request,
};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription::UnrecognisedName;
use tokio::time::{sleep, timeout};

use crate::{
    Endpoint, Error,
    tls::{self, Peer},
};

/// The user of a token that names none.
pub const DEFAULT_USER: &str = "default";
const CONNECT_WAIT: Duration = Duration::from_secs(20);
const ANSWER_WAIT: Duration = Duration::from_secs(100);
const TOKEN_SECONDS: u64 = 600;
const SMALLEST_BODY: usize = 1024;

fn unix_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

struct Wire {
    http: SendRequest<Full<Bytes>>,
    peer: Peer,
    tenant: TenantId,
}

impl Wire {
    async fn send(
        &mut self,
        head: request::Builder,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        let head = head
            .header(header::HOST, self.tenant.server_name())
            .header(header::CONTENT_TYPE, "application/json");
        let request =
            head.body(Full::new(body)).or(Err(Error::Malformed("to be had at that path")))?;
        self.http.ready().await?;
        Ok(self.http.send_request(request).await?)
    }

    /// A request that the tenant's identity signs, and the whole of its answer.
    async fn signed(
        &mut self,
        keys: &TenantKeys,
        purpose: Purpose,
        method: Method,
        body: Bytes,
    ) -> Result<Bytes, Error> {
        let path = if matches!(purpose, Purpose::Attest) { ATTEST_PATH } else { KEY_PATH };
        let proof = Proof::sign(keys, purpose, &self.peer.exporter, unix_now());
        let head =
            Request::builder().method(method).uri(path).header(PROOF_HEADER, proof.to_string());
        let exchange = async {
            let response = Error::unless_success(self.send(head, body).await?).await?;
            let body = Limited::new(response.into_body(), MAX_ATTESTATION_BYTES).collect().await;
            Ok(body.or(Err(Error::Malformed("whole")))?.to_bytes())
        };
        timeout(ANSWER_WAIT, exchange).await.unwrap_or(Err(Error::Malformed("here in time")))
    }
}

/// A TLS connection to something that has proved nothing. It can carry no secret.
pub struct Unverified(Wire);

impl Unverified {
    pub async fn connect(endpoint: &Endpoint, tenant: TenantId) -> Result<Self, Error> {
        let opened =
            timeout(CONNECT_WAIT, async { tls::handshake(endpoint.dial().await?, tenant).await })
                .await;
        let (tls, peer) =
            opened.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|cause| {
                match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::AlertReceived(UnrecognisedName)) => {
                        Error::UnknownTenant(tenant)
                    }
                    _ => Error::Connect { endpoint: endpoint.clone(), cause },
                }
            })?;
        let (http, driver) = http1::handshake(TokioIo::new(tls)).await?;
        tokio::spawn(driver);
        Ok(Self(Wire { http, peer, tenant }))
    }

    /// Asks for evidence and judges it. All that is sent is a nonce, and a signature that is
    /// worthless on any other connection.
    pub async fn verify(self, keys: &TenantKeys, policy: &Policy) -> Result<Attested, Error> {
        let mut wire = self.0;
        let nonce = Hex(random());
        let question = Bytes::from(serde_json::json!(AttestRequest { nonce }).to_string());
        let mut tries_left = 20;
        let answer = loop {
            match wire.signed(keys, Purpose::Attest, Method::POST, question.clone()).await {
                Err(Error::Status { status: 429, .. }) if tries_left > 0 => tries_left -= 1,
                answer => break answer?,
            }
            sleep(Duration::from_millis(250)).await;
        };
        let attestation =
            Attestation::from_json(&answer).or(Err(Error::Malformed("an attestation")))?;

        let Peer { exporter, cell_key, boot_ca, names_tenant } = &wire.peer;
        let binding = Binding { nonce, exporter: *exporter };
        let expected = Expected {
            tenant: wire.tenant,
            binding,
            cell_key: *cell_key,
            boot_ca: sha256(boot_ca),
        };
        let at = SystemTime::now();
        let appraisal = policy.appraise(&attestation, &expected, at);
        let Some(verified) = appraisal.verified() else {
            return Err(Error::Refused(Box::new(appraisal)));
        };
        if !names_tenant {
            return Err(Error::Certificate);
        }
        let (ca, max_age) = (boot_ca.to_vec(), policy.max_age());
        let boot = VerifiedBoot { verified, appraisal, attestation, ca, at, max_age };
        Ok(Attested { wire, boot: Arc::new(boot) })
    }

    /// Accepts a further connection to a boot that was verified within the policy's `max_age`.
    /// That is sound because a tenant's claims are frozen for the boot.
    pub fn resume(self, boot: &Arc<VerifiedBoot>) -> Result<Attested, Box<Self>> {
        let Wire { peer, tenant, .. } = &self.0;
        let same =
            *peer.boot_ca == *boot.ca && *tenant == boot.claims().tenant && peer.names_tenant;
        if same && boot.is_fresh() {
            Ok(Attested { wire: self.0, boot: boot.clone() })
        } else {
            Err(Box::new(self))
        }
    }
}

/// One boot of an appliance, as one tenant verified it.
pub struct VerifiedBoot {
    verified: Verified,
    appraisal: Appraisal,
    attestation: Attestation,
    ca: Vec<u8>,
    at: SystemTime,
    max_age: Duration,
}

impl VerifiedBoot {
    pub fn claims(&self) -> &Claims {
        self.verified.claims()
    }

    pub fn appraisal(&self) -> &Appraisal {
        &self.appraisal
    }

    pub fn attestation(&self) -> &Attestation {
        &self.attestation
    }

    /// The boot's CA, with which stock HTTPS clients reach the cell until the appliance restarts.
    pub fn ca_pem(&self) -> String {
        let body = data_encoding::BASE64.encode(&self.ca);
        let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    }

    /// By the wall clock, which runs on while a laptop sleeps.
    pub(crate) fn is_fresh(&self) -> bool {
        self.at.elapsed().is_ok_and(|age| age < self.max_age)
    }
}

/// The terms on which a cell holds the KV key.
#[derive(Debug, Clone, Copy)]
pub struct Lease {
    pub ttl: Duration,
    /// Whether sealed blocks may leave the VM, and so outlive it.
    pub host_storage: bool,
}

impl Default for Lease {
    fn default() -> Self {
        Self { ttl: Duration::from_secs(300), host_storage: false }
    }
}

/// A request to the OpenAI API.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub path: String,
    pub body: Bytes,
    /// Asks for one streamed frame in each such interval.
    pub clock: Option<Duration>,
}

impl Call {
    pub fn post(path: &str, json: &serde_json::Value) -> Self {
        Self { method: Method::POST, path: path.into(), body: json.to_string().into(), clock: None }
    }
}

/// A connection to a cell that has met the policy.
pub struct Attested {
    wire: Wire,
    boot: Arc<VerifiedBoot>,
}

impl Attested {
    pub fn boot(&self) -> &Arc<VerifiedBoot> {
        &self.boot
    }

    pub async fn lend_key(&mut self, keys: &TenantKeys, lease: Lease) -> Result<KeyStatus, Error> {
        let ttl_seconds = lease.ttl.as_secs().try_into().unwrap_or(u32::MAX);
        let lease = KeyLease {
            key: Hex(*keys.kv_key().expose()),
            ttl_seconds,
            host_storage: lease.host_storage,
        };
        self.key_route(keys, Method::PUT, serde_json::json!(lease).to_string().into()).await
    }

    pub async fn key_status(&mut self, keys: &TenantKeys) -> Result<KeyStatus, Error> {
        self.key_route(keys, Method::GET, Bytes::new()).await
    }

    /// Wipes the key in the cell, and deletes the tenant's sealed blocks.
    pub async fn forget_key(&mut self, keys: &TenantKeys) -> Result<KeyStatus, Error> {
        self.key_route(keys, Method::DELETE, Bytes::new()).await
    }

    async fn key_route(
        &mut self,
        keys: &TenantKeys,
        method: Method,
        body: Bytes,
    ) -> Result<KeyStatus, Error> {
        let answer = self.wire.signed(keys, Purpose::Key, method, body).await?;
        serde_json::from_slice(&answer).or(Err(Error::Malformed("a key status")))
    }

    /// Sends a call under a short-lived token that is good for this boot alone.
    pub async fn send(
        &mut self,
        keys: &TenantKeys,
        user: &str,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        let (claims, issued) = (self.boot.claims(), unix_now());
        let grant = Grant {
            user: user.into(),
            issued,
            expires: issued + TOKEN_SECONDS,
            isolation: vec![claims.isolation],
            boot: Some(claims.boot_ca),
        };
        let bearer = format!("Bearer {}", Token::sign(keys, &grant).expose());
        let mut head = Request::builder()
            .method(&call.method)
            .uri(&call.path)
            .header(header::AUTHORIZATION, bearer);
        if let Some(clock) = call.clock {
            head = head.header(CLOCK_HEADER, clock.as_millis().to_string());
        }
        self.wire.send(head, padded(&call.body)).await
    }

    /// Waits until the last reply has been read. False if the connection ended instead.
    pub(crate) async fn reusable(&mut self) -> bool {
        self.wire.http.ready().await.is_ok()
    }
}

/// Trailing spaces leave JSON as it is, and leave only a power of two to be seen on the wire.
fn padded(body: &[u8]) -> Bytes {
    let mut padded = body.to_vec();
    if (1..MAX_BODY_BYTES).contains(&body.len()) {
        padded.resize(body.len().next_power_of_two().clamp(SMALLEST_BODY, MAX_BODY_BYTES), b' ');
    }
    padded.into()
}
