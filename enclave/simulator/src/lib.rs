//! Evidence in the vendors' formats, signed under a locally made root. It protects nothing.
//!
//! Each machine is built from a plan, so a test can spoil one field and keep every signature good.

mod gpu;
mod pki;
mod snp;
mod tdx;

pub use gpu::{GpuPlan, OcspPlan, OcspStatus, RimPlan, SimulatedGpu};
pub use pki::{ALWAYS, CertificatePlan, CrlPlan, Extension};
pub use snp::{AMD, SnpMachine, SnpPlan};
pub use tdx::{TdxMachine, TdxPlan};

use std::sync::Arc;

use anchorite_attester::{GpuDriver, Simulation};
use anchorite_protocol::sha256;
use anchorite_text::{Hex, TextError};
use anchorite_verify::{
    Collateral, CpuEvidence, Measurement, NvidiaCollateral,
    pki::{Certificate, SIMULATED_ROOT_NAME},
    snp::{Generation, Signer},
};
use aws_lc_rs::digest;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use self::pki::{Algorithm, Holder, Key};

const FILE_VERSION: u32 = 1;

/// The format that a simulator writes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SimulatedCpu {
    #[default]
    Snp,
    Tdx,
}

impl SimulatedCpu {
    fn algorithm(self) -> Algorithm {
        if self == Self::Snp { Algorithm::RsaPss } else { Algorithm::P256 }
    }
}

/// Stands in for the vendors: one root, under which machines are certified.
pub struct Authority {
    root: Holder,
    /// Kept with the root, because an RSA key is slow to make.
    intermediate_key: Arc<Key>,
}

impl Authority {
    pub fn generate(cpu: SimulatedCpu) -> Self {
        Self::named(cpu, SIMULATED_ROOT_NAME)
    }

    /// An authority whose root has another name, as a forger's would.
    pub fn named(cpu: SimulatedCpu, name: &str) -> Self {
        let key = Arc::new(Key::generate(cpu.algorithm()));
        let certificate = CertificatePlan::authority(name, 1).sign(&key, name, &key);
        let root = Holder { name: name.into(), key, certificate };
        Self { root, intermediate_key: Arc::new(Key::generate(cpu.algorithm())) }
    }

    /// The fingerprint that a policy's `simulated_root` names.
    pub fn root(&self) -> Hex<32> {
        sha256(&self.root.certificate)
    }
}

/// One simulated machine with nothing wrong. Restarts and replicas share its root through a file.
pub struct Simulator {
    cpu: SimulatedCpu,
    authority: Authority,
    machine: Machine,
    collateral: Collateral,
    launch_digest: Option<Hex<48>>,
}

enum Machine {
    Snp(Box<SnpMachine>),
    Tdx(Box<TdxMachine>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SimulatorFile {
    version: u32,
    cpu: SimulatedCpu,
    root_certificate: String,
    root_key: String,
    intermediate_key: String,
    launch_digest: Option<Hex<48>>,
}

impl Simulator {
    pub fn generate(cpu: SimulatedCpu) -> Self {
        Self::under(Authority::generate(cpu), cpu, None)
    }

    /// Makes its SNP reports carry this digest, as that of an image which it runs. Nothing checks it.
    pub fn with_launch_digest(self, digest: Hex<48>) -> Self {
        Self::under(self.authority, self.cpu, Some(digest))
    }

    fn under(authority: Authority, cpu: SimulatedCpu, launch_digest: Option<Hex<48>>) -> Self {
        let mut collateral = Collateral::default();
        let machine = match cpu {
            SimulatedCpu::Snp => {
                let mut plan = SnpPlan::new(Generation::Genoa, Signer::Vcek);
                if let Some(digest) = launch_digest {
                    put(&mut plan.report, snp::MEASUREMENT_OFFSET, &digest.0);
                }
                let machine = authority.snp(&plan);
                collateral.amd = Some(machine.collateral.clone());
                Machine::Snp(Box::new(machine))
            }
            SimulatedCpu::Tdx => {
                let machine = authority.tdx(&TdxPlan::default());
                collateral.intel = Some(machine.collateral.clone());
                Machine::Tdx(Box::new(machine))
            }
        };
        Self { cpu, authority, machine, collateral, launch_digest }
    }

    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        let file: SimulatorFile = anchorite_text::from_toml(bytes)?;
        anchorite_text::check_version("simulator files", file.version, FILE_VERSION)?;
        let damaged = |name| TextError::new(format!("`{name}` is damaged"));
        let decode = |text: &str| BASE64.decode(text.trim().as_bytes()).ok().map(Zeroizing::new);
        let key = |name, text| {
            let key = decode(text).and_then(|pkcs8| Key::from_pkcs8(file.cpu.algorithm(), &pkcs8));
            key.map(Arc::new).ok_or_else(|| damaged(name))
        };
        let root_key = key("root_key", &file.root_key)?;
        let certificate = decode(&file.root_certificate)
            .and_then(|der| Certificate::parse(&der).ok())
            .filter(|certificate| certificate.key() == root_key.public())
            .ok_or_else(|| damaged("root_certificate"))?;
        let (name, certificate) = (certificate.name().into(), certificate.der().into());
        let authority = Authority {
            root: Holder { name, key: root_key, certificate },
            intermediate_key: key("intermediate_key", &file.intermediate_key)?,
        };
        Ok(Self::under(authority, file.cpu, file.launch_digest))
    }

    /// The text of the file. Whoever holds it can sign any evidence under this root.
    pub fn expose_file(&self) -> Zeroizing<String> {
        let Authority { root, intermediate_key } = &self.authority;
        let digest = self.launch_digest.map(|digest| format!("launch_digest = \"{digest}\"\n"));
        Zeroizing::new(format!(
            "# The keys of a simulated Anchorite platform, which protects nothing from its host.\n\
             # A policy accepts it with: simulated_root = \"{}\"\n\
             version = {FILE_VERSION}\ncpu = \"{}\"\nroot_certificate = \"{}\"\n\
             root_key = \"{}\"\nintermediate_key = \"{}\"\n{}",
            self.root(),
            if self.cpu == SimulatedCpu::Snp { "snp" } else { "tdx" },
            BASE64.encode(&root.certificate),
            BASE64.encode(root.key.expose()),
            BASE64.encode(intermediate_key.expose()),
            digest.unwrap_or_default(),
        ))
    }

    pub fn cpu(&self) -> SimulatedCpu {
        self.cpu
    }

    /// The fingerprint that a policy's `simulated_root` names.
    pub fn root(&self) -> Hex<32> {
        self.authority.root()
    }

    /// What its reports say was booted. A simulator measures nothing, so this is what it was told.
    pub fn measurement(&self) -> Measurement {
        match self.cpu {
            SimulatedCpu::Snp => {
                Measurement::Snp(self.launch_digest.unwrap_or(Hex(snp::measurement())))
            }
            SimulatedCpu::Tdx => Measurement::Tdx(tdx::measurement()),
        }
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }
}

impl Simulation for Simulator {
    fn root(&self) -> Hex<32> {
        self.authority.root()
    }

    fn report(&self, report_data: &[u8; 64]) -> CpuEvidence {
        match &self.machine {
            Machine::Snp(machine) => machine.report(report_data),
            Machine::Tdx(machine) => machine.report(report_data),
        }
    }

    fn collateral(&self) -> Collateral {
        self.collateral.clone()
    }

    fn gpu(&self) -> (Box<dyn GpuDriver>, NvidiaCollateral) {
        let gpu = self.authority.gpu(&GpuPlan::default());
        let collateral = gpu.collateral.clone();
        (Box::new(gpu), collateral)
    }
}

fn put(bytes: &mut [u8], offset: usize, field: &[u8]) {
    bytes[offset..][..field.len()].copy_from_slice(field);
}

/// `bytes` after their length, as a little-endian number of `width` bytes.
fn prefixed(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_le_bytes()[..width], bytes].concat()
}

fn sha384(bytes: &[u8]) -> [u8; 48] {
    digest::digest(&digest::SHA384, bytes).as_ref().try_into().expect("SHA-384 gives 48 bytes")
}
