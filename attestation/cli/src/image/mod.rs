//! `image` builds, measures and releases the guest image.

pub mod release;

use std::{env, path::PathBuf};

use anchorite_files::{note, one_line};
use anchorite_image::{
    CloudImage, DEBIAN_KEYRING, DEFAULT_MIRROR, DEFAULT_SNAPSHOT, Flavour, GpuFiles, Image, Inputs,
    MAX_VCPUS, Places, Stale, VcpuType,
};
use anchorite_protocol::Hex;
use anyhow::{Context, Result};
use serde_json::json;

use crate::say;

/// Build, measure and release the guest image
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  anchorite image build --out image")]
pub enum ImageCommand {
    /// Build the image from the source and its pinned inputs, without root
    #[command(after_help = "Example:\n  anchorite image build --out image")]
    Build(Build),
    /// Compute what the hardware will measure, from the image's files
    #[command(
        after_help = "Example:\n  anchorite image measure image --vcpus 8 --vcpu-type EPYC-Genoa"
    )]
    Measure(Measure),
    /// Make a publisher's key file, for signing releases
    #[command(after_help = "Example:\n  anchorite image keygen --out publisher.key")]
    Keygen(release::Keygen),
    /// Sign an image's measurements as a numbered release
    #[command(
        after_help = "Example:\n  anchorite image sign image --key publisher.key --release 7 --expires 90d --out release.toml"
    )]
    Sign(release::Sign),
    /// Pin the packages that Debian offers now. This changes the measurement
    #[command(after_help = "Example:\n  anchorite image lock")]
    Lock(Lock),
    /// Download every pinned package into the cache, and report those that are gone
    #[command(after_help = "Example:\n  anchorite image fetch --cache inputs")]
    Fetch(Fetch),
    /// Unpack the pinned QEMU, without root
    #[command(
        after_help = "Example:\n  anchorite image qemu --out qemu && qemu/bin/qemu-system-x86_64 --version"
    )]
    Qemu(Qemu),
}

impl ImageCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Build(build) => build.run(),
            Self::Measure(measure) => measure.run(),
            Self::Keygen(keygen) => keygen.run(),
            Self::Sign(sign) => sign.run(),
            Self::Lock(lock) => lock.run(),
            Self::Fetch(fetch) => fetch.run(),
            Self::Qemu(qemu) => qemu.run(),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Inputs")]
struct Where {
    /// Anchorite's source tree
    #[arg(long, value_name = "DIR", default_value = ".")]
    source: PathBuf,
    /// The lock file [default: $ANCHORITE_IMAGE_LOCK, or images/image.lock in the source]
    #[arg(long, value_name = "FILE")]
    lock: Option<PathBuf>,
    /// Keeps downloads and compiled code [default: $ANCHORITE_IMAGE_CACHE, or ~/.cache/anchorite/image]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// A Debian mirror, without its final /debian [default: $ANCHORITE_DEBIAN_MIRROR, or http://deb.debian.org]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
    /// Has what the mirror dropped, or "none" [default: $ANCHORITE_DEBIAN_SNAPSHOT, or https://snapshot.debian.org]
    #[arg(long, value_name = "URL")]
    snapshot: Option<String>,
}

impl Where {
    fn places(self) -> Result<Places> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let url = |given: Option<String>, name, default: &str| {
            given.or(variable(name)).as_deref().unwrap_or(default).trim_end_matches('/').to_owned()
        };
        let caches = path("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let cache = self.cache.or(path("ANCHORITE_IMAGE_CACHE"));
        let cache = cache.or(caches.map(|caches| caches.join("anchorite/image")));
        let lock = self.lock.or(path("ANCHORITE_IMAGE_LOCK"));
        let mirror = url(self.mirror, "ANCHORITE_DEBIAN_MIRROR", DEFAULT_MIRROR);
        let snapshot = url(self.snapshot, "ANCHORITE_DEBIAN_SNAPSHOT", DEFAULT_SNAPSHOT);
        Ok(Places {
            lock: lock.unwrap_or(self.source.join("images/image.lock")),
            source: self.source,
            cache: cache.context("there is no home folder: give --cache")?,
            // People will paste the address from their sources.list.
            mirror: mirror.strip_suffix("/debian").unwrap_or(&mirror).into(),
            snapshot: (snapshot != "none").then_some(snapshot),
            progress: |step| note!("{step}"),
        })
    }

    fn inputs(self) -> Result<Inputs> {
        Inputs::open(self.places()?)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Cloud {
    /// Google Cloud's TDX machines
    Gcp,
}

#[derive(clap::Args)]
pub struct Build {
    /// The folder to make. It must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Make the flavour for machines without a TEE. It hides nothing from the operator
    #[arg(long)]
    simulated: bool,
    /// Make a disk for this cloud's confidential VMs
    #[arg(long, value_name = "NAME")]
    cloud: Option<Cloud>,
    /// For development: take this anchorite-enclave instead of building it. Nobody can reproduce that
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    /// Make the GPU flavour from this NVIDIA driver, 580 or later: a .run file or a tar archive
    #[arg(long, value_name = "ARCHIVE", requires = "driver_sha256")]
    driver: Option<PathBuf>,
    /// The driver archive's SHA-256
    #[arg(long, value_name = "HEX", requires = "driver")]
    driver_sha256: Option<Hex<32>>,
    /// The nvidia-cublas wheel that images/image.toml pins, for the GPU flavour
    #[arg(long, value_name = "WHEEL", requires = "driver")]
    cublas: Option<PathBuf>,
    /// The wheel's SHA-256, if it is not the pinned one
    #[arg(long, value_name = "HEX", requires = "cublas")]
    cublas_sha256: Option<Hex<32>>,
    #[command(flatten)]
    inputs: Where,
}

impl Build {
    fn run(self) -> Result<()> {
        let Self { out, simulated, program, cublas, cublas_sha256, .. } = self;
        let gpu = (self.driver.zip(self.driver_sha256)).map(|(driver, driver_sha256)| GpuFiles {
            driver,
            driver_sha256,
            cublas,
            cublas_sha256,
        });
        let flavour = Flavour { simulated, gcp: self.cloud == Some(Cloud::Gcp), gpu, program };
        self.inputs.inputs()?.build(&flavour, &out)?;
        if flavour.program.is_some() {
            note!(
                "Warning: the program was not built from the source, so nobody can reproduce this image."
            );
        }
        warn_if(simulated);
        let shape = if flavour.gcp { "" } else { " --vcpus N --vcpu-type TYPE" };
        say!("Built {0}. Next: anchorite image measure {0}{shape}", out.display());
        Ok(())
    }
}

pub fn warn_if(simulated: bool) {
    if simulated {
        note!("Warning: this image is SIMULATED. Its host can read everything.");
    }
}

pub fn vcpu_count() -> impl clap::builder::TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_VCPUS))
}

#[derive(clap::Args)]
pub struct Measure {
    /// A folder from `image build`
    #[arg(value_name = "DIR")]
    image: PathBuf,
    /// The guest's number of vCPUs. A cloud's image needs neither this nor their type
    #[arg(long, value_name = "N", value_parser = vcpu_count(), requires = "vcpu_type")]
    vcpus: Option<u32>,
    /// EPYC-v4, EPYC-Milan, EPYC-Genoa or EPYC-Turin
    #[arg(long, value_name = "TYPE", requires = "vcpus")]
    vcpu_type: Option<VcpuType>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Measure {
    fn run(self) -> Result<()> {
        if let Some(image) = CloudImage::open(&self.image)? {
            return self.show_cloud(image);
        }
        let image = open_to_trust(&self.image)?;
        let shape = self.vcpus.zip(self.vcpu_type);
        let (vcpus, vcpu_type) =
            shape.context("SEV-SNP measures the VM's shape, so give --vcpus and --vcpu-type")?;
        let (snp, tdx) = (image.snp_measurement(vcpus, vcpu_type)?, image.tdx_registers()?);
        warn_if(image.is_simulated());
        if self.json {
            let result = json!({
                "vcpus": vcpus,
                "vcpu_type": vcpu_type.to_string(),
                "simulated": image.is_simulated(),
                "gpu": image.has_gpu(),
                "snp_measurement": snp,
                "mrtd": tdx.mrtd,
                "mrtd_verified": false,
                "rtmr1": tdx.rtmr1,
                "rtmr2": tdx.rtmr2,
                "kernel_authenticode": tdx.kernel_authenticode,
            });
            say!("{result}");
        } else {
            say!("SEV-SNP, {vcpus} x {vcpu_type}\n  measurement  {snp}\nTDX");
            say!("  MRTD         {} (unverified: never compared with hardware)", tdx.mrtd);
            say!("  RTMR0        depends on the host, and goes in the policy with --rtmr0");
            say!("  RTMR1        {}\n  RTMR2        {}", tdx.rtmr1, tdx.rtmr2);
        }
        Ok(())
    }

    fn show_cloud(&self, image: CloudImage) -> Result<()> {
        let CloudImage { rtmr1, rtmr2, authenticode, simulated, gpu } = image;
        warn_if(simulated);
        if self.json {
            let result = json!({
                "cloud": "gcp", "simulated": simulated, "gpu": gpu,
                "rtmr1": rtmr1, "rtmr2": rtmr2, "kernel_authenticode": authenticode,
            });
            say!("{result}");
        } else {
            say!("TDX on Google Cloud (never compared with a quote from this image)");
            say!(
                "  MRTD         Google's firmware, which a policy accepts by Google's endorsement"
            );
            say!(
                "  RTMR0        depends on the machine's shape, and goes in the policy with --rtmr0"
            );
            say!("  RTMR1        {rtmr1}\n  RTMR2        {rtmr2}");
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Lock {
    /// The keys that must have signed Debian's indexes
    #[arg(long, value_name = "FILE", default_value = DEBIAN_KEYRING)]
    keyring: PathBuf,
    #[command(flatten)]
    inputs: Where,
}

impl Lock {
    fn run(self) -> Result<()> {
        let places = self.inputs.places()?;
        let changes = places.refresh_lock(&self.keyring)?;
        for change in &changes {
            say!("{change}");
        }
        let outcome = if changes.is_empty() { "pins the same packages" } else { "has new pins" };
        say!("{} {outcome}", places.lock.display());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Fetch {
    /// Print the outcome as JSON, with the dropped packages under "stale"
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: Where,
}

impl Fetch {
    fn run(self) -> Result<()> {
        let outcome = self.inputs.inputs().and_then(|inputs| inputs.fetch_all());
        match (&outcome, self.json) {
            (Ok(count), true) => say!("{}", json!({"outcome": "fetched", "packages": count})),
            (Ok(count), false) => say!("All {count} pinned packages are in the cache"),
            (Err(error), true) => match error.downcast_ref::<Stale>() {
                Some(stale) => say!("{}", json!({"outcome": "stale", "stale": stale.packages})),
                None => say!("{}", json!({"outcome": "failed", "error": one_line(error)})),
            },
            (Err(_), false) => {}
        }
        outcome.map(drop)
    }
}

#[derive(clap::Args)]
pub struct Qemu {
    /// The folder to make. It must be new or empty, and can be moved
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    inputs: Where,
}

impl Qemu {
    fn run(self) -> Result<()> {
        self.inputs.inputs()?.unpack_qemu(&self.out)?;
        say!("{}", self.out.join("bin/qemu-system-x86_64").display());
        Ok(())
    }
}

/// For a command that leads to tenants trusting the image.
pub fn open_to_trust(folder: &std::path::Path) -> Result<Image> {
    let image = Image::open(folder)?;
    if image.is_open_to_its_host() {
        note!(
            "warning: DO NOT TRUST {}. It has the kernel and firmware of commit 408b9cb, which let \
             the host in on SEV-SNP and on TDX. Build the image again with this release.",
            folder.display()
        );
    }
    Ok(image)
}
