//! A TLS server in a cell's place. It keeps all the plaintext that a client sends it.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use anchorite_client::Endpoint;
use anchorite_protocol::{
    ATTEST_PATH, AttestRequest, Binding, EXPORTER_LABEL, Hex, KeyStatus, TenantId, sha256,
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PublicKeyData,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::text;

/// What the stand-in knows when it is asked for evidence.
pub struct Question {
    pub binding: Binding,
    pub cell_key: Hex<32>,
    pub boot_ca: Hex<32>,
}

pub struct StandIn {
    pub endpoint: Endpoint,
    heard: Arc<Mutex<String>>,
}

impl StandIn {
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
        let (ca, key) = (
            CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
            KeyPair::generate().unwrap(),
        );
        let leaf =
            CertificateParams::new([named.server_name()]).unwrap().signed_by(&key, &ca).unwrap();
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
            heard: Arc::default(),
        };
        let heard = stand_in.heard.clone();
        tokio::spawn(async move {
            loop {
                let tls = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
                let exporter = Hex(tls
                    .get_ref()
                    .1
                    .export_keying_material([0; 32], EXPORTER_LABEL, None)
                    .unwrap());
                let (heard, attest) = (heard.clone(), attest.clone());
                let service = service_fn(move |request: Request<Incoming>| {
                    let (heard, attest) = (heard.clone(), attest.clone());
                    async move {
                        let (head, body) = request.into_parts();
                        let body = body.collect().await.unwrap().to_bytes();
                        *heard.lock().unwrap() += &format!(
                            "{} {} {:?} {}\n",
                            head.method,
                            head.uri,
                            head.headers,
                            text(&body)
                        );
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
                        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(reply))))
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(tls), service));
            }
        });
        stand_in
    }

    /// One line for each request.
    pub fn heard(&self) -> String {
        self.heard.lock().unwrap().clone()
    }
}
