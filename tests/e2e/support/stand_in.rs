//! A TLS server in a cell's place. It keeps all the plaintext that a client sends it.

use std::{
    future::ready,
    sync::{Arc, Mutex},
};

use anchorite_attester::Attester;
use anchorite_client::{Endpoint, TenantKeys};
use anchorite_protocol::{
    ATTEST_PATH, AttestRequest, Binding, Claims, EXPORTER_LABEL, Hex, KeyStatus, TenantId, sha256,
};
use anchorite_simulator::SnpPlan;
use anchorite_verify::{
    Attestation, Collateral, Evidence,
    snp::{Generation, Signer},
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PublicKeyData,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::json;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{CHAT, Rig, text};

/// A launch measurement that no policy of a rig lists.
pub const OTHER_IMAGE: Hex<48> = Hex([0xab; 48]);
const MEASUREMENT_OFFSET: usize = 0x90;

/// When the stand-in closes the connection, in place of answering a chat.
#[derive(Clone, Copy, PartialEq)]
pub enum HangUp {
    BeforeTheBody,
    AfterTheBody,
}

/// What the stand-in knows when it is asked for evidence.
pub struct Question {
    pub binding: Binding,
    pub cell_key: Hex<32>,
    pub boot_ca: Hex<32>,
}

#[derive(Clone)]
struct Identity {
    named: TenantId,
    ca: Arc<CertifiedIssuer<'static, KeyPair>>,
    key: Arc<KeyPair>,
}

pub struct StandIn {
    identity: Identity,
    pub endpoint: Endpoint,
    pub port: u16,
    heard: Arc<Mutex<String>>,
    hang_up: Arc<Mutex<Option<HangUp>>>,
}

impl StandIn {
    /// Holds the rig's simulated hardware, and so attests whatever claims `change` leaves.
    pub async fn impostor(rig: &Rig, named: TenantId, change: fn(&mut Claims)) -> Self {
        let mut claims = rig.attested(0).await.unwrap().boot().claims().clone();
        change(&mut claims);
        let attester = Attester::simulated(rig.simulator());
        Self::claiming(named, claims, move |report_data| attester.evidence(report_data).unwrap())
            .await
    }

    /// A genuine machine under the rig's root, which has booted [`OTHER_IMAGE`].
    pub async fn of_another_image(rig: &Rig, tenant: usize) -> Self {
        let claims = rig.attested(tenant).await.unwrap().boot().claims().clone();
        let mut plan = SnpPlan::new(Generation::Genoa, Signer::Vcek);
        plan.report[MEASUREMENT_OFFSET..][..48].copy_from_slice(&OTHER_IMAGE.0);
        let machine = rig.simulator().authority().snp(&plan);
        let genuine = Attester::simulated(rig.simulator()).evidence(&[0; 64]).unwrap();
        let collateral =
            Collateral { amd: Some(machine.collateral.clone()), ..Collateral::default() };
        let template = Evidence { collateral, ..genuine };
        let evidence =
            move |data: &[u8; 64]| Evidence { cpu: machine.report(data), ..template.clone() };
        Self::claiming(claims.tenant, claims, evidence).await
    }

    async fn claiming(
        named: TenantId,
        claims: Claims,
        evidence: impl Fn(&[u8; 64]) -> Evidence + Send + Sync + 'static,
    ) -> Self {
        Self::start(named, move |Question { binding, cell_key, boot_ca }| {
            let claims = json!(Claims { cell_key, boot_ca, ..claims.clone() }).to_string();
            let evidence = evidence(&binding.report_data(&claims));
            ready(json!(Attestation::new(binding, claims, evidence)).to_string())
        })
        .await
    }

    pub async fn start<F>(
        named: TenantId,
        attest: impl Fn(Question) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = String> + Send,
    {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "stand-in CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap().into();
        Self::serve(Identity { named, ca: ca.into(), key }, attest).await
    }

    /// Holds this one's key, or that of another cell of its boot, and can only replay `evidence`.
    pub async fn thief(&self, has_this_key: bool, evidence: &Attestation) -> Self {
        let (mut identity, evidence) = (self.identity.clone(), json!(evidence).to_string());
        if !has_this_key {
            identity.key = KeyPair::generate().unwrap().into();
        }
        Self::serve(identity, move |_| ready(evidence.clone())).await
    }

    async fn serve<F>(
        identity: Identity,
        attest: impl Fn(Question) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = String> + Send,
    {
        let (named, ca, key) = (identity.named, &*identity.ca, &*identity.key);
        let leaf =
            CertificateParams::new([named.server_name()]).unwrap().signed_by(key, ca).unwrap();
        let (cell_key, boot_ca) = (sha256(&key.subject_public_key_info()), sha256(ca.der()));
        let config = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![leaf.der().clone(), ca.der().clone()],
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        );
        let (acceptor, attest) = (TlsAcceptor::from(Arc::new(config.unwrap())), Arc::new(attest));

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stand_in = Self {
            endpoint: listener.local_addr().unwrap().to_string().parse().unwrap(),
            port: listener.local_addr().unwrap().port(),
            identity,
            heard: Arc::default(),
            hang_up: Arc::default(),
        };
        let (heard, hang_up) = (stand_in.heard.clone(), stand_in.hang_up.clone());
        tokio::spawn(async move {
            loop {
                let Ok(tls) = acceptor.accept(listener.accept().await.unwrap().0).await else {
                    continue;
                };
                let exporter = Hex(tls
                    .get_ref()
                    .1
                    .export_keying_material([0; 32], EXPORTER_LABEL, None)
                    .unwrap());
                let (heard, attest, hang_up) = (heard.clone(), attest.clone(), hang_up.clone());
                let service = service_fn(move |request: Request<Incoming>| {
                    let (heard, attest) = (heard.clone(), attest.clone());
                    let hang_up = hang_up.lock().unwrap().filter(|_| request.uri() == CHAT);
                    async move {
                        if hang_up == Some(HangUp::BeforeTheBody) {
                            return Err("hung up");
                        }
                        let (head, body) = request.into_parts();
                        let body = body.collect().await.unwrap().to_bytes();
                        *heard.lock().unwrap() += &format!(
                            "{} {} {:?} {}\n",
                            head.method,
                            head.uri,
                            head.headers,
                            text(&body)
                        );
                        if hang_up.is_some() {
                            return Err("hung up");
                        }
                        let reply = if head.uri == ATTEST_PATH {
                            let AttestRequest { nonce } = serde_json::from_slice(&body).unwrap();
                            attest(Question {
                                binding: Binding { nonce, exporter },
                                cell_key,
                                boot_ca,
                            })
                            .await
                        } else {
                            let status = KeyStatus {
                                leased: true,
                                expires_in_seconds: None,
                                host_storage: false,
                                blocks: Default::default(),
                            };
                            serde_json::to_string(&status).unwrap()
                        };
                        let head = Response::builder().header("anchorite-padding", "0000");
                        Ok(head.body(Full::new(Bytes::from(reply))).unwrap())
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(tls), service));
            }
        });
        stand_in
    }

    pub fn hang_up(&self, when: HangUp) {
        *self.hang_up.lock().unwrap() = Some(when);
    }

    /// Whether it was sent the KV key, a token and the prompt.
    pub fn secrets_heard(&self, keys: &TenantKeys, prompt: &str) -> [bool; 3] {
        let key = Hex(*keys.kv_key().expose()).to_string();
        [&key, "Bearer", prompt].map(|secret| self.heard().contains(secret))
    }

    /// One line for each request.
    pub fn heard(&self) -> String {
        self.heard.lock().unwrap().clone()
    }
}
