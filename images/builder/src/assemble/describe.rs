//! The manifest and the bill of materials. Neither holds a time, a path or a mirror.

use std::{collections::BTreeMap, path::Path};

use anchorite_protocol::sha256;
use anchorite_text::Hex;
use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Flavour,
    gpu::Volume,
    kernel::Kernel,
    program::{Crate, PROGRAM, Program},
};
use crate::{
    inputs::{Input, Inputs, Pin},
    system::{file_name, files_under, sha256_file, write},
};

const MANIFEST_VERSION: u32 = 1;
const SNP_FIRMWARE_CHANGE: &str =
    "Debian's AmdSev build, without its ways of starting code that SEV-SNP has not measured";
const TDX_FIRMWARE_CHANGE: &str = "Debian's IntelTdx build, with a blank variable store";
const KERNEL_CHANGE: &str = "Built with the config and patches in images/kernel";

pub struct Description<'a> {
    pub inputs: &'a Inputs,
    /// The inputs from which files are in the image.
    pub shipped: &'a [Input],
    /// Those that only shaped it.
    pub tools: &'a [Input],
    pub kernel: &'a Kernel,
    pub program: &'a Program,
    pub volume: Option<&'a Volume>,
    pub flavour: &'a Flavour,
}

impl Description<'_> {
    /// `folder` holds the rest of the image.
    pub fn write(&self, folder: &Path) -> Result<()> {
        write(&folder.join("sbom.cdx.json"), format!("{:#}\n", self.bill()?), 0o644)?;
        write(&folder.join("manifest.json"), format!("{:#}\n", self.manifest(folder)?), 0o644)
    }

    fn manifest(&self, folder: &Path) -> Result<Value> {
        let mut files = BTreeMap::new();
        for path in files_under(folder)? {
            let about = json!({"sha256": sha256_file(&path)?, "bytes": path.metadata()?.len()});
            files.insert(file_name(&path).to_owned(), about);
        }
        let origin = self.program.origin.as_ref();
        Ok(json!({
            "version": MANIFEST_VERSION,
            "anchorite": env!("CARGO_PKG_VERSION"),
            "simulated": self.flavour.simulated,
            "cloud": self.flavour.gcp.then_some("gcp"),
            "snp_firmware": (!self.flavour.gcp).then_some(SNP_FIRMWARE_CHANGE),
            "tdx_firmware": (!self.flavour.gcp).then_some(TDX_FIRMWARE_CHANGE),
            "kernel": self.kernel.release()?,
            "kernel_recipe": self.kernel.recipe.iter().cloned().collect::<BTreeMap<_, _>>(),
            "lock_sha256": sha256(self.inputs.lock.to_file()?.as_bytes()),
            "program": {
                "sha256": sha256(&self.program.bytes),
                "built_from_source": origin.is_some(),
                "rustc": origin.map(|origin| &origin.rustc),
                "cargo_lock_sha256": origin.map(|origin| origin.cargo_lock),
            },
            "gpu": self.volume.map(|volume| json!({
                "driver": volume.driver_version,
                "driver_sha256": volume.driver_sha256,
                "cublas_sha256": volume.cublas_sha256,
                "verity_root_hash": volume.verity.root_hash,
                "verity_data_blocks": volume.verity.data_blocks,
            })),
            "not_pinned_by_hash": [
                "the Rust toolchain, whose version is checked",
                "the host's C compiler and library, which link only build scripts and macros",
                "cargo's own config files",
                "the host's sh, coreutils, awk, grep, sed, perl, dpkg-deb, tar, gzip, unzip and xz",
            ],
            "files": files,
        }))
    }

    /// CycloneDX 1.6.
    fn bill(&self) -> Result<Value> {
        let lock = &self.inputs.lock;
        let shipped = lock.pins_of(self.shipped)?;
        let tools = lock.pins_of(self.tools)?.into_iter().filter(|pin| !shipped.contains(pin));
        let mut components: Vec<Value> =
            shipped.iter().map(|pin| package(pin, "required")).collect();
        components.extend(tools.map(|pin| package(pin, "excluded")));
        components.push(json!({
            "type": "application",
            "name": PROGRAM,
            "description": "The guest's init",
            "hashes": hashes(sha256(&self.program.bytes)),
        }));
        if let Some(origin) = &self.program.origin {
            components
                .push(json!({"type": "library", "name": "rust-std", "version": origin.rustc}));
            components.extend(origin.crates.iter().map(rust_crate));
        }
        if let Some(volume) = self.volume {
            components.push(json!({
                "type": "device-driver",
                "name": "nvidia-driver",
                "version": volume.driver_version,
                "hashes": hashes(volume.driver_sha256),
            }));
            let hashes = hashes(volume.cublas_sha256);
            components.push(json!({"type": "library", "name": "nvidia-cublas", "hashes": hashes}));
        }
        // The crates in a program that was handed in are not known.
        let aggregate = if self.program.origin.is_some() { "complete" } else { "incomplete" };
        Ok(json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {"component": {
                "type": "operating-system",
                "bom-ref": "image",
                "name": "anchorite-image",
                "version": env!("CARGO_PKG_VERSION"),
            }},
            "components": components,
            "compositions": [{"aggregate": aggregate, "assemblies": ["image"]}],
        }))
    }
}

fn hashes(sha256: Hex<32>) -> Value {
    json!([{"alg": "SHA-256", "content": sha256}])
}

fn purl(kind: &str, name: &str, version: &str) -> String {
    format!("pkg:{kind}/{name}@{version}").replace('+', "%2B")
}

fn package(pin: &Pin, scope: &str) -> Value {
    let architecture = if pin.path.ends_with("_all.deb") { "all" } else { "amd64" };
    let purl = format!("{}?arch={architecture}", purl("deb/debian", &pin.name, &pin.version));
    let mut component = json!({
        "type": "library",
        "bom-ref": purl,
        "name": pin.name,
        "version": pin.version,
        "scope": scope,
        "purl": purl,
        "hashes": hashes(pin.sha256),
    });
    let change = match &*pin.name {
        "ovmf-amdsev" => SNP_FIRMWARE_CHANGE,
        "ovmf-inteltdx" => TDX_FIRMWARE_CHANGE,
        name if name.starts_with("linux-source") => KERNEL_CHANGE,
        _ => return component,
    };
    component["pedigree"] = json!({"patches": [{"type": "unofficial"}], "notes": change});
    component
}

fn rust_crate(package: &Crate) -> Value {
    let purl = purl("cargo", &package.name, &package.version);
    let mut component = json!({
        "type": "library",
        "bom-ref": purl,
        "name": package.name,
        "version": package.version,
    });
    // Without a checksum it is one of the project's own, and not on crates.io.
    if let Some(checksum) = package.checksum {
        (component["purl"], component["hashes"]) = (purl.into(), hashes(checksum));
    }
    if !package.licence.is_empty() {
        component["licenses"] = json!([{"expression": package.licence}]);
    }
    component
}
