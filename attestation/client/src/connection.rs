//! One connection, before and after verification. Only this file can make an [`Attested`].

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anchorite_protocol::{
    ATTEST_PATH, AttestOffer, Binding, CLOCK_HEADER, Claims, Hex, KEY_PATH, KeyLease, KeyStatus,
    MAX_LEASE_SECONDS, Purpose, TenantId, TenantKeys, random, receipt::RECEIPT_HEADER,
    receipt_start::SERIES_HEADER, sha256,
};
use anchorite_verify::{Appraisal, Attestation, Expected, Policy, Refusal, Verified};
use bytes::Bytes;
use hyper::{HeaderMap, Method, Request, Response, body::Incoming, header, http::request::Builder};
use rustls::AlertDescription::UnrecognisedName;
use tokio::time::{sleep, timeout};

use crate::{
    Caller, Endpoint, Error,
    padding::padded_body,
    server_name::ServerNameIndex,
    tls::{self, Peer},
    wire::Wire,
};

/// The user of a token that names none.
pub const DEFAULT_USER: &str = "default";
const CONNECT_WAIT: Duration = Duration::from_secs(20);
/// With `max_age = 0`, how long the connection that was attested takes new calls.
const SHORTEST_REUSE: Duration = Duration::from_secs(10);

/// Which cell a peer says that it is. The handshake proves the key; anyone can copy the CA.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CellId {
    pub boot_ca: Hex<32>,
    pub key: Hex<32>,
}

/// A TLS connection to something that has proved nothing. It can carry no secret.
pub struct Unverified(Wire);

impl Unverified {
    /// Connects by the tenant's usual server name.
    pub async fn connect(endpoint: &Endpoint, tenant: TenantId) -> Result<Self, Error> {
        Self::connect_by(endpoint, tenant, ServerNameIndex::FIRST).await
    }

    pub(crate) async fn connect_by(
        endpoint: &Endpoint,
        tenant: TenantId,
        name_index: ServerNameIndex,
    ) -> Result<Self, Error> {
        let open = async {
            tls::handshake(endpoint.dial().await?, tenant, name_index.server_name(tenant)).await
        };
        let opened = timeout(CONNECT_WAIT, open).await;
        let (tls, peer) =
            opened.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|cause| {
                match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::AlertReceived(UnrecognisedName)) => {
                        Error::UnknownTenant(tenant)
                    }
                    _ => Error::Connect { endpoint: endpoint.clone(), cause },
                }
            })?;
        Ok(Self(Wire::new(tls, peer, tenant).await?))
    }

    pub(crate) fn cell_id(&self) -> CellId {
        CellId { boot_ca: sha256(&self.0.peer.boot_ca), key: self.0.peer.cell_key }
    }

    /// Asks for evidence and judges it. All that is sent is a nonce, and a signature that is
    /// worthless on any other connection.
    pub async fn verify(self, keys: &TenantKeys, policy: &Policy) -> Result<Attested, Error> {
        let mut wire = self.0;
        let nonce = Hex(random());
        let boot_gpu_report = !policy.needs_fresh_gpu_report();
        let offer = AttestOffer { boot_gpu_report, ..AttestOffer::new(nonce) };
        let question = Bytes::from(serde_json::json!(offer).to_string());
        let mut tries_left = 20;
        let answer = loop {
            match wire
                .signed(keys, Purpose::Attest, Method::POST, ATTEST_PATH, question.clone())
                .await
            {
                Err(Error::Status { status: 429, .. }) if tries_left > 0 => tries_left -= 1,
                answer => break answer?,
            }
            sleep(Duration::from_millis(250)).await;
        };
        let attestation = Attestation::from_json(&answer).map_err(|refusal| match refusal {
            Refusal::Version(_) => Error::Refused(Box::new(refusal.into())),
            _ => Error::Malformed("an attestation"),
        })?;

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

    /// Accepts a further connection to the cell that was verified, within the policy's `max_age`.
    /// The CA alone is not enough: it also vouches for every cell that has ended, and revokes none.
    pub fn resume(self, boot: &Arc<VerifiedBoot>) -> Result<Attested, Box<Self>> {
        let Wire { peer, tenant, .. } = &self.0;
        let same = peer.cell_key == boot.claims().cell_key
            && *peer.boot_ca == *boot.ca
            && *tenant == boot.claims().tenant
            && peer.names_tenant;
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
    /// What the hardware vouched for.
    pub fn claims(&self) -> &Claims {
        self.verified.claims()
    }

    /// Each check that was made.
    pub fn appraisal(&self) -> &Appraisal {
        &self.appraisal
    }

    /// The evidence, as it was received.
    pub fn attestation(&self) -> &Attestation {
        &self.attestation
    }

    /// The boot's CA, with which stock HTTPS clients reach the cell until the appliance restarts.
    pub fn ca_pem(&self) -> String {
        anchorite_verify::pki::to_pem(&self.ca)
    }

    /// By the wall clock, which runs on while a laptop sleeps.
    pub(crate) fn is_fresh(&self) -> bool {
        self.at.elapsed().is_ok_and(|age| age < self.max_age)
    }

    /// How much longer a connection that is already open may take new calls.
    pub(crate) fn reuse_left(&self) -> Duration {
        let limit = if self.max_age.is_zero() { SHORTEST_REUSE } else { self.max_age };
        self.at.elapsed().map_or(Duration::ZERO, |age| limit.saturating_sub(age))
    }
}

/// The terms on which a cell holds the KV key.
#[derive(Debug, Clone, Copy)]
pub struct Lease {
    /// How long after each loan the cell wipes the key.
    pub ttl: Duration,
    /// Whether sealed blocks may leave the VM, and so outlive it.
    pub host_storage: bool,
}

impl Default for Lease {
    fn default() -> Self {
        Self { ttl: Duration::from_secs(300), host_storage: false }
    }
}

impl Lease {
    /// These terms, widened so that they neither shorten the cell's present lease nor turn its host
    /// storage off. A cell has one lease, and the last loan sets it for all of a tenant's clients.
    pub fn joining(self, present: &KeyStatus) -> Self {
        // The cell rounds down.
        let left = present.expires_in_seconds.map_or(0, |left| left.saturating_add(1));
        Self {
            ttl: self.ttl.max(Duration::from_secs(left.min(MAX_LEASE_SECONDS.into()))),
            host_storage: self.host_storage || present.host_storage,
        }
    }
}

/// A request to the OpenAI API.
#[derive(Clone)]
pub struct Call {
    /// `POST`, or `GET` for the list of models.
    pub method: Method,
    /// Such as `/v1/chat/completions`.
    pub path: String,
    /// JSON. It is padded on the wire.
    pub body: Bytes,
    /// Asks for one streamed frame in each such interval.
    pub clock: Option<Duration>,
    /// Asks for a [receipt](crate::receipt).
    pub receipt: bool,
}

impl Call {
    /// A `POST` with no clock and no receipt.
    pub fn post(path: &str, json: &serde_json::Value) -> Self {
        let body = json.to_string().into();
        Self { method: Method::POST, path: path.into(), body, clock: None, receipt: false }
    }

    /// What an application's HTTP request comes to. Of its headers, only the two that ask for a
    /// clock and a receipt count. The error is a message for the application.
    pub fn from_http(
        method: Method,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Self, String> {
        // A base URL works with or without its `/v1`.
        let path = format!("/v1{}", path.strip_prefix("/v1").unwrap_or(path));
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        // What is no number goes on as zero, for the cell to refuse.
        let clock =
            header(CLOCK_HEADER).map(|text| Duration::from_millis(text.parse().unwrap_or(0)));
        let receipt = header(RECEIPT_HEADER).map_or(Ok(false), str::parse);
        let receipt = receipt.or(Err(format!("`{RECEIPT_HEADER}` must be true or false")))?;
        Ok(Self { method, path, body, clock, receipt })
    }
}

/// A connection to a cell that has met the policy.
pub struct Attested {
    pub(crate) wire: Wire,
    boot: Arc<VerifiedBoot>,
}

impl Attested {
    /// The boot that this cell runs in.
    pub fn boot(&self) -> &Arc<VerifiedBoot> {
        &self.boot
    }

    /// Gives the cell the KV key, for the time of the lease.
    pub async fn lend_key(&mut self, keys: &TenantKeys, lease: Lease) -> Result<KeyStatus, Error> {
        let ttl_seconds = lease.ttl.as_secs().try_into().unwrap_or(u32::MAX);
        let lease = KeyLease {
            key: Hex(*keys.kv_key().expose()),
            ttl_seconds,
            host_storage: lease.host_storage,
        };
        let body = padded_body(serde_json::json!(lease).to_string().as_bytes());
        self.key_route(keys, Method::PUT, body).await
    }

    /// Whether the cell holds the key, and what it has sealed.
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
        let answer = self.wire.signed(keys, Purpose::Key, method, KEY_PATH, body).await?;
        serde_json::from_slice(&answer).or(Err(Error::Malformed("a key status")))
    }

    /// Sends a call under a short-lived token that is good for this boot alone. The
    /// response's extensions hold that boot, as an `Arc<VerifiedBoot>`.
    pub async fn send(
        &mut self,
        keys: &TenantKeys,
        user: &str,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        self.send_with(
            keys,
            &Caller::User(user.into()),
            None,
            call,
            Request::builder().uri(&call.path),
        )
        .await
    }

    pub(crate) fn authorized(&self, keys: &TenantKeys, caller: &Caller, head: Builder) -> Builder {
        head.header(header::AUTHORIZATION, caller.authorization(keys, self.boot.claims()))
    }

    /// `head` has the path. With a `series`, a reply that has a receipt is numbered in it.
    pub(crate) async fn send_with(
        &mut self,
        keys: &TenantKeys,
        caller: &Caller,
        series: Option<Hex<16>>,
        call: &Call,
        head: Builder,
    ) -> Result<Response<Incoming>, Error> {
        let mut head = self.authorized(keys, caller, head.method(&call.method));
        if let Some(series) = series {
            head = head.header(SERIES_HEADER, series.to_string());
        }
        if let Some(clock) = call.clock {
            head = head.header(CLOCK_HEADER, clock.as_millis().to_string());
        }
        if call.receipt {
            head = head.header(RECEIPT_HEADER, "true");
        }
        let mut response = self.wire.call(head, padded_body(&call.body)).await?;
        response.extensions_mut().insert(self.boot.clone());
        Ok(response)
    }

    /// Waits until the last reply has been read. False if the connection ended instead.
    pub(crate) async fn reusable(&mut self) -> bool {
        self.wire.ready().await.is_ok()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.wire.is_closed()
    }
}
