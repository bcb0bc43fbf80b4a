//! One request to one service.

use std::{sync::Arc, time::Duration};

use anchorite_verify::{MAX_COLLATERAL_BYTES, Time};
use ureq::{
    Agent, Proxy,
    tls::{RootCerts, TlsConfig},
};

use crate::{
    Services,
    cache::{ENTRY_VERSION, Entry},
};

const TIMEOUT: Duration = Duration::from_secs(20);

/// The headers in which Intel, or a cache in front of it, sends the signer's certificates.
const ISSUER_CHAIN_HEADERS: [&str; 4] = [
    "TCB-Info-Issuer-Chain",
    "SGX-TCB-Info-Issuer-Chain",
    "SGX-Enclave-Identity-Issuer-Chain",
    "SGX-PCK-CRL-Issuer-Chain",
];

/// Each has its own rate limit, and its own outages.
#[derive(Debug, Clone, Copy)]
pub enum Service {
    Amd,
    Intel,
    IntelRootCrl,
    Google,
    NvidiaRim,
    NvidiaOcsp,
}

pub struct Request {
    pub service: Service,
    /// What follows the service's address.
    pub path: String,
    /// Makes the request a POST.
    pub ocsp: Option<Vec<u8>>,
}

impl Request {
    pub fn get(service: Service, path: impl Into<String>) -> Self {
        Self { service, path: path.into(), ocsp: None }
    }
}

pub enum Failure {
    /// The service is down, or wants to be left alone for this many seconds at least.
    Service { cause: String, retry_after: i64 },
    /// The service is up, and did not give this document.
    Document(String),
}

pub fn agent(services: &Services) -> Agent {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(if services.proxy_from_environment { Proxy::try_from_env() } else { None })
        .timeout_global(Some(TIMEOUT))
        .max_redirects(0)
        .http_status_as_error(false);
    config.build().into()
}

pub fn send(
    agent: &Agent,
    services: &Services,
    request: &Request,
    now: Time,
) -> Result<Entry, Failure> {
    let (address, key) = match request.service {
        Service::Amd => (&services.amd, None),
        Service::Intel => (&services.intel, None),
        Service::IntelRootCrl => (&services.intel_root_crl, None),
        Service::Google => (&services.google, None),
        Service::NvidiaRim => (&services.nvidia_rim, services.nvidia_key.as_ref()),
        Service::NvidiaOcsp => (&services.nvidia_ocsp, services.nvidia_key.as_ref()),
    };
    let url = match request.path.as_str() {
        "" => address.clone(),
        path => format!("{}{path}", address.trim_end_matches('/')),
    };
    let mut head = ureq::http::Request::builder().uri(url);
    if let Some(key) = key {
        head = head.header("Authorization", format!("Bearer {}", key.trim()));
    }
    let sent = match &request.ocsp {
        Some(body) => {
            let head = head.method("POST").header("Content-Type", "application/ocsp-request");
            head.body(body.as_slice()).map(|request| agent.run(request))
        }
        None => head.body(()).map(|request| agent.run(request)),
    };
    let down = |error: ureq::Error| Failure::Service { cause: error.to_string(), retry_after: 0 };
    let mut response = sent.map_err(|error| down(error.into()))?.map_err(down)?;

    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let cause = format!("the service answered {}", response.status());
    match response.status().as_u16() {
        200 => {}
        429 | 500.. => {
            let seconds = header("Retry-After").and_then(|text| text.parse::<u32>().ok());
            return Err(Failure::Service { cause, retry_after: seconds.unwrap_or(0).into() });
        }
        _ => return Err(Failure::Document(cause)),
    }
    let issuer_chain = ISSUER_CHAIN_HEADERS.into_iter().find_map(header).unwrap_or_default();
    let issuer_chain: Vec<u8> = percent_encoding::percent_decode_str(issuer_chain).collect();
    let body = response.body_mut().with_config().limit(MAX_COLLATERAL_BYTES as u64).read_to_vec();
    let body = body.map_err(|error| match error {
        ureq::Error::BodyExceedsLimit(_) => Failure::Document("the reply is too large".into()),
        other => down(other),
    })?;
    Ok(Entry {
        version: ENTRY_VERSION,
        fetched: now.0,
        body: body.into(),
        issuer_chain: issuer_chain.into(),
    })
}
