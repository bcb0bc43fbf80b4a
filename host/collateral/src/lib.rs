//! Fetches the vendors' certificates and revocation lists on the host, and keeps them fresh.
//!
//! Nothing here is trusted: each client verifies whatever is stapled. Replies are parsed only to
//! learn when they expire, and to keep an error page from replacing a good document.
//!
//! This is tested against mock servers, and has not been run against the vendors' own.

mod amd;
mod cache;
mod http;
mod intel;
pub mod nvidia;
mod round;

use std::{
    collections::HashMap,
    io,
    path::Path,
    time::{Duration, SystemTime},
};

use anchorite_protocol::Hex;
use anchorite_verify::{Blob, Collateral, CollateralRequest, google::Endorsement};
use serde::Deserialize;

use cache::Cache;
use http::{Request, Service};
use round::{Dated, Pause, Round};

/// Where the documents come from. The default is the vendors' own services.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Services {
    pub amd: String,
    pub intel: String,
    pub intel_root_crl: String,
    pub google: String,
    pub nvidia_rim: String,
    pub nvidia_ocsp: String,
    /// Sent to both of NVIDIA's services as a bearer token.
    pub nvidia_key: Option<String>,
    /// Whether to honour `HTTPS_PROXY` and its kin.
    pub proxy_from_environment: bool,
    /// Whether AMD's CRL and NVIDIA's OCSP replies count as needed, as in a default policy.
    pub require_revocation: bool,
}

impl Default for Services {
    fn default() -> Self {
        Self {
            amd: "https://kdsintf.amd.com".into(),
            intel: "https://api.trustedservices.intel.com".into(),
            intel_root_crl: "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"
                .into(),
            google: "https://storage.googleapis.com/gce_tcb_integrity".into(),
            nvidia_rim: "https://rim.attestation.nvidia.com".into(),
            nvidia_ocsp: "https://ocsp.ndis.nvidia.com/".into(),
            nvidia_key: None,
            proxy_from_environment: true,
            require_revocation: true,
        }
    }
}

/// Blocks on the network, so it belongs on a thread of its own.
pub struct Fetcher {
    services: Services,
    agent: ureq::Agent,
    cache: Cache,
    /// By service after a 429 or an outage, and by document after any other failure.
    pauses: HashMap<String, Pause>,
}

/// The outcome of [`Fetcher::refresh`].
#[derive(Debug)]
pub struct Refresh {
    /// The best there is. A vendor's part is absent if a document that it needs was never fetched.
    pub collateral: Collateral,
    /// What the operator should know. The cache may well have covered for all of it.
    pub problems: Vec<Problem>,
    /// When to call again: between a second and an hour from now.
    pub again_in: Duration,
}

/// One line about one document.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{document}: {cause}")]
pub struct Problem {
    pub document: String,
    pub cause: String,
    /// Whether clients will refuse the evidence for want of this document.
    pub leaves_gap: bool,
}

impl Refresh {
    /// The first document that clients need, and that is missing or expired.
    pub fn gap(&self) -> Option<&str> {
        self.problems.iter().find(|problem| problem.leaves_gap).map(|problem| &*problem.document)
    }
}

impl Fetcher {
    /// Creates the cache's folder if need be. Several processes may share it.
    pub fn new(cache_folder: &Path, services: Services) -> io::Result<Self> {
        let (agent, cache) = (http::agent(&services), Cache::open(cache_folder)?);
        Ok(Self { services, agent, cache, pauses: HashMap::new() })
    }

    /// Fetches whatever is missing or due, and takes the rest from the cache.
    pub fn refresh(&mut self, request: &CollateralRequest, now: SystemTime) -> Refresh {
        let mut round = Round::new(self, now.into());
        let collateral = Collateral {
            amd: request.amd.as_ref().and_then(|wanted| amd::fetch(&mut round, wanted)),
            intel: request.intel.as_ref().and_then(|wanted| intel::fetch(&mut round, wanted)),
            nvidia: request.nvidia.as_ref().and_then(|wanted| nvidia::fetch(&mut round, wanted)),
        };
        round.finish(collateral)
    }

    /// Google's endorsement of the firmware that has this MRTD.
    pub fn endorsement(&mut self, mrtd: Hex<48>, now: SystemTime) -> Result<Blob, Problem> {
        let mut round = Round::new(self, now.into());
        let request = Request::get(Service::Google, format!("/ovmf_x64_csm/tdx/{mrtd}.binarypb"));
        let found = round.get("Google's endorsement of the firmware", &request, |entry| {
            Ok(Dated {
                expires: Endorsement::parse(&entry.body)?.expires(),
                value: entry.body.clone(),
            })
        });
        found.map(|it| it.value).ok_or_else(|| round.problems.pop().expect("a miss is noted"))
    }
}
