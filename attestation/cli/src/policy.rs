//! Writes a tenant's policy.

use std::path::{Path, PathBuf};

use anchorite_files::{self as files, Readers, note};
use anchorite_image::{CloudImage, TdxRegisters};
use anchorite_protocol::Hex;
use anchorite_verify::{
    Measurement, PolicySeed, Publisher, TdxMeasurement,
    google::{self, DiskImage},
    policy_template,
};
use anyhow::{Result, ensure};

use crate::{
    image::{Cloud, release::Shapes},
    say,
};

#[derive(clap::Args)]
pub struct PolicyInit {
    /// An image to trust, measured from its files; may be repeated
    #[arg(long, value_name = "DIR")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    shapes: Shapes,
    /// Also trust this cloud's firmware. A cloud's --image implies it
    #[arg(long, value_name = "NAME")]
    cloud: Option<Cloud>,
    /// Trust the releases that this public key signs, as `anchorite image keygen` prints it
    #[arg(long, value_name = "HEX", requires = "min_release")]
    publisher: Option<Hex<32>>,
    /// The oldest of the publisher's releases to accept
    #[arg(long, value_name = "N", requires = "publisher")]
    min_release: Option<u32>,
    /// An SEV-SNP launch measurement to trust; may be repeated
    #[arg(long, value_name = "HEX")]
    measurement: Vec<Hex<48>>,
    /// A model to trust, as `anchorite digest` prints it; may be repeated
    #[arg(long, value_name = "HEX")]
    model_digest: Vec<Hex<32>>,
    /// Trust any model
    #[arg(long, conflicts_with = "model_digest")]
    any_model: bool,
    /// Trust a simulator's root. This is for tests: it hides nothing from the operator
    #[arg(long, value_name = "HEX")]
    simulated_root: Option<Hex<32>>,
    /// The file to make, instead of printing. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl PolicyInit {
    pub fn run(self) -> Result<()> {
        let publisher = self.publisher.zip(self.min_release);
        let mut seed = PolicySeed {
            simulated_root: self.simulated_root,
            measurements: self.measurement.iter().copied().map(Measurement::Snp).collect(),
            publisher: publisher.map(|(key, min_release)| Publisher { key, min_release }),
            rtmr0: self.shapes.rtmr0.clone(),
            model_digests: self.model_digest.clone(),
            any_model: self.any_model,
            ..PolicySeed::default()
        };
        let names_an_image = !self.image.is_empty() || publisher.is_some();
        ensure!(seed.rtmr0.is_empty() || names_an_image, "--rtmr0 needs --image or --publisher");
        let mut disks = Vec::new();
        for folder in &self.image {
            match CloudImage::open(folder)? {
                Some(CloudImage { rtmr1, rtmr2, simulated, .. }) => {
                    self.allow(folder, simulated)?;
                    disks.push(DiskImage { rtmr1, rtmr2 });
                }
                None => self.trust_image(folder, &mut seed)?,
            }
        }
        if self.image.len() > disks.len() && seed.rtmr0.is_empty() {
            note!(
                "Without --rtmr0, this policy trusts the image on SEV-SNP and refuses it on TDX."
            );
        }
        if !disks.is_empty() && seed.rtmr0.is_empty() {
            note!(
                "Without --rtmr0, this policy refuses every machine. `anchorite verify` shows a machine's value."
            );
        }
        if names_an_image && seed.model_digests.is_empty() && !seed.any_model {
            note!("It trusts no model yet: add --model-digest, or fill in `model_digests`.");
        }
        let mut policy = policy_template(&seed);
        if self.cloud == Some(Cloud::Gcp) || !disks.is_empty() {
            note!("This policy trusts any firmware that Google signs.");
            policy += &google::policy_section(&disks);
        }
        match self.out {
            Some(path) => files::create(&path, &policy, Readers::Anyone)?,
            None => say!("{}", policy.trim_end()),
        }
        Ok(())
    }

    fn allow(&self, folder: &Path, simulated: bool) -> Result<()> {
        ensure!(
            !simulated || self.simulated_root.is_some(),
            "{} is a simulated image, which hides nothing from its host. For a trial, give --simulated-root",
            folder.display()
        );
        Ok(())
    }

    fn trust_image(&self, folder: &Path, seed: &mut PolicySeed) -> Result<()> {
        let image = crate::image::open_to_trust(folder)?;
        self.allow(folder, image.is_simulated())?;
        for (digest, shape) in self.shapes.snp_measurements(&image)? {
            seed.measurements.push(Measurement::Snp(digest));
            seed.labels.insert(digest, format!("{}, {shape}", folder.display()));
        }
        if !self.shapes.rtmr0.is_empty() {
            let TdxRegisters { mrtd, rtmr1, rtmr2, .. } = image.tdx_registers()?;
            seed.measurements.extend(self.shapes.rtmr0.iter().map(|&rtmr0| {
                Measurement::Tdx(TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, rtmr3: Hex([0; 48]) })
            }));
        }
        Ok(())
    }
}
