//! Says which images to trust: in a policy, or in a signed release.

use std::{path::PathBuf, time::SystemTime};

use anchorite_files::{self as files, Readers, note};
use anchorite_image::{CloudImage, Image, PublisherKey, VcpuType};
use anchorite_protocol::Hex;
use anchorite_text::Span;
use anchorite_verify::{Release, TdxImage, Time, google::ENDORSED_MRTD};
use anyhow::{Result, ensure};

use super::{vcpu_count, warn_if};
use crate::say;

/// The VMs that may run an image.
#[derive(clap::Args)]
pub struct Shapes {
    /// Numbers of vCPUs, for SEV-SNP
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = vcpu_count(),
        default_value = "1,2,4,8,16,32,64", requires = "image")]
    vcpus: Vec<u32>,
    /// Types of vCPU, for SEV-SNP
    #[arg(long, value_name = "TYPE", value_delimiter = ',', default_values_t = VcpuType::ALL, requires = "image")]
    vcpu_type: Vec<VcpuType>,
    /// RTMR0 of a TDX machine shape, taken from a machine that you trust; may be repeated
    #[arg(long, value_name = "HEX")]
    pub rtmr0: Vec<Hex<48>>,
}

impl Shapes {
    /// Each launch digest, with its shape in words.
    pub fn snp_measurements(&self, image: &Image) -> Result<Vec<(Hex<48>, String)>> {
        let mut found = Vec::new();
        for &kind in &self.vcpu_type {
            for &count in &self.vcpus {
                found.push((image.snp_measurement(count, kind)?, format!("{count} x {kind}")));
            }
        }
        Ok(found)
    }
}

#[derive(clap::Args)]
pub struct Keygen {
    /// The file to make. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let key = PublisherKey::generate();
        files::create(&self.out, &key.expose_file(), Readers::Owner)?;
        say!("publisher: {}", key.public_key());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Sign {
    /// Folders from `image build`, such as one for each flavour
    #[arg(value_name = "DIR", required_unless_present = "measurement")]
    image: Vec<PathBuf>,
    /// The publisher's key file, from `image keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The release's number. A later release has a higher one
    #[arg(long, value_name = "N")]
    release: u32,
    /// When clients stop accepting it: a date such as 2030-01-31, or a duration from now
    #[arg(long, value_name = "WHEN", default_value = "90d", value_parser = expiry)]
    expires: Time,
    #[command(flatten)]
    shapes: Shapes,
    /// A further SEV-SNP launch measurement; may be repeated
    #[arg(long, value_name = "HEX")]
    measurement: Vec<Hex<48>>,
    /// The file to make, instead of printing. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

fn expiry(text: &str) -> Result<Time, &'static str> {
    let from_now = text.parse().map(|Span(span)| Time::from(SystemTime::now() + span));
    from_now
        .or(text.parse())
        .or(Err("expected a date such as 2030-01-31, or a duration such as 90d"))
}

impl Sign {
    pub fn run(self) -> Result<()> {
        let (number, expires) = (self.release, self.expires);
        ensure!(expires > SystemTime::now().into(), "--expires is {expires}, which has passed");
        let key = files::parse(&self.key, PublisherKey::from_file)?;
        let (mut snp, mut tdx) = (self.measurement, Vec::new());
        for folder in &self.image {
            if let Some(CloudImage { rtmr1, rtmr2, simulated, .. }) = CloudImage::open(folder)? {
                warn_if(simulated);
                tdx.push(TdxImage { mrtd: ENDORSED_MRTD, rtmr1, rtmr2 });
                continue;
            }
            let image = super::open_to_trust(folder)?;
            warn_if(image.is_simulated());
            snp.extend(self.shapes.snp_measurements(&image)?.into_iter().map(|(digest, _)| digest));
            let registers = image.tdx_registers()?;
            tdx.push(TdxImage {
                mrtd: registers.mrtd,
                rtmr1: registers.rtmr1,
                rtmr2: registers.rtmr2,
            });
        }
        let text = key.sign(&Release { number, expires, snp, tdx, rtmr0: self.shapes.rtmr0 })?;
        match self.out {
            Some(path) => files::create(&path, &text, Readers::Anyone)?,
            None => say!("{}", text.trim_end()),
        }
        note!(
            "Release {number} is valid until {expires}. To trust it and later ones: \
             anchorite policy init --publisher {} --min-release {number}",
            key.public_key()
        );
        Ok(())
    }
}
