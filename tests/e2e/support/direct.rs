//! An ordinary HTTPS client that trusts a verified boot's CA, as `curl` would.

use std::sync::Arc;

use anchorite_client::Attested;
use anchorite_protocol::{EXPORTER_LABEL, Hex};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response, body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{CHAT, Rig, text};

#[derive(Clone)]
pub struct Direct {
    pub config: Arc<ClientConfig>,
    pub name: String,
    pub port: u16,
}

pub struct Connection {
    http: http1::SendRequest<Full<Bytes>>,
    pub exporter: Hex<32>,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Direct {
    pub async fn to(rig: &Rig, tenant: usize) -> Self {
        Self::trusting(&rig.attested(tenant).await.unwrap(), rig.port)
    }

    pub fn trusting(cell: &Attested, port: u16) -> Self {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(cell.boot().ca_pem().as_bytes()).unwrap())
            .unwrap();
        let builder = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { config: config.into(), name: cell.boot().claims().tenant.server_name(), port }
    }

    pub async fn tls(&self) -> TlsStream<TcpStream> {
        let tcp = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        TlsConnector::from(self.config.clone())
            .connect(self.name.clone().try_into().unwrap(), tcp)
            .await
            .unwrap()
    }

    pub async fn connect(&self) -> Connection {
        let tls = self.tls().await;
        let exporter =
            Hex(tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None).unwrap());
        let (http, driver) = http1::handshake(TokioIo::new(tls)).await.unwrap();
        tokio::spawn(driver);
        Connection { http, exporter }
    }

    pub async fn chat(&self, token: &str, request: &Value) -> Answer {
        let bearer = format!("Bearer {token}");
        self.connect()
            .await
            .send("POST", CHAT, &[("authorization", &bearer)], request.to_string())
            .await
    }
}

impl Connection {
    /// Returns with the head of the reply.
    pub async fn open(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Response<Incoming> {
        let head = Request::builder().method(method).uri(path);
        let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        self.http.ready().await.unwrap();
        self.http.send_request(head.body(Full::new(body.into())).unwrap()).await.unwrap()
    }

    pub async fn chat(&mut self, token: &str, request: &Value) -> Response<Incoming> {
        let bearer = format!("Bearer {token}");
        self.open("POST", CHAT, &[("authorization", &bearer)], request.to_string()).await
    }

    pub async fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Answer {
        let (head, body) = self.open(method, path, headers, body).await.into_parts();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: text(&body.collect().await.unwrap().to_bytes()),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.http.is_closed()
    }
}
