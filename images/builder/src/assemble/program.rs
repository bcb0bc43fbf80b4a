//! Builds `anchorite-enclave` so that every machine gets the same bytes.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anchorite_protocol::sha256;
use anchorite_text::Hex;
use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Flavour;
use crate::{
    inputs::{Input, Inputs},
    system::{read, run, run_for_text},
};

pub const PROGRAM: &str = "anchorite-enclave";
const TARGET: &str = "x86_64-unknown-linux-gnu";

pub struct Program {
    pub bytes: Vec<u8>,
    /// None for a program that the user handed in.
    pub origin: Option<Origin>,
}

pub struct Origin {
    pub rustc: String,
    pub cargo_lock: Hex<32>,
    pub crates: Vec<Crate>,
}

#[derive(Deserialize)]
pub struct Crate {
    pub name: String,
    pub version: String,
    /// The project's own crates have none.
    pub checksum: Option<Hex<32>>,
    #[serde(default)]
    pub licence: String,
}

impl Program {
    pub fn prebuilt(path: &Path) -> Result<Self> {
        let bytes = read(path)?;
        let is_x86_64 = bytes.starts_with(b"\x7fELF\x02") && bytes.get(18) == Some(&62);
        ensure!(is_x86_64, "{} is not an x86-64 Linux program", path.display());
        Ok(Self { bytes, origin: None })
    }

    /// The simulator, the CUDA backend and the uplink are linked only into the flavours that use them.
    pub fn build(inputs: &Inputs, flavour: &Flavour) -> Result<Self> {
        let wanted = [
            flavour.simulated.then_some("simulator"),
            flavour.gpu.as_ref().map(|_| "cuda"),
            flavour.gcp.then_some("cloud"),
        ];
        let features =
            &format!("--features={}", Vec::from_iter(wanted.into_iter().flatten()).join(","));
        let (source, cache) = (&inputs.places.source, &inputs.places.cache);
        let rust = Rust::find(source, &inputs.recipe.rustc)?;
        // This step alone may use the network, so it keeps the user's environment.
        let crates = crates(source, features)?;
        let tools = inputs.tools(&[Input::Compiler])?;
        // Cargo tells changes by their time, so two source trees cannot share a folder.
        let key = sha256(format!("{source:?} {tools:?}").as_bytes()).to_string();
        let target = cache.join(format!("target-{}", &key[..16]));
        let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or(env::home_dir().map(|home| home.join(".cargo")));
        let cargo_home = std::path::absolute(cargo_home.context("set HOME or CARGO_HOME")?)?;

        // A later entry wins, and any of these may lie inside the source tree.
        let mut renamed = vec![
            (source.clone(), "/source".to_owned()),
            (tools.clone(), "/tools".into()),
            (target.clone(), "/target".into()),
            (rust.sysroot.join("lib/rustlib/src/rust"), format!("/rustc/{}", rust.commit)),
        ];
        let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten();
        renamed.extend(registries.flatten().map(|folder| (folder.path(), "/crates".into())));
        let renamed: Vec<String> =
            renamed.iter().map(|(from, to)| format!("{}={to}", from.display())).collect();
        if let Some(path) = renamed.iter().find(|path| path.contains(char::is_whitespace)) {
            anyhow::bail!(
                "C compiler flags cannot carry the space in {path:?}: use another folder"
            );
        }

        let tool = |name| tools.join(format!("usr/bin/x86_64-linux-gnu-{name}"));
        let sysroot = format!("--sysroot={}", tools.display());
        let mut c_flags = vec![sysroot.clone()];
        c_flags.extend(renamed.iter().map(|pair| format!("-ffile-prefix-map={pair}")));
        // Flags, unlike cargo's linker setting, leave build scripts to the host's own linker.
        let mut rust_flags =
            vec![format!("-Clinker={}", tool("gcc-14").display()), format!("-Clink-arg={sysroot}")];
        rust_flags.extend(renamed.iter().map(|pair| format!("--remap-path-prefix={pair}")));

        (inputs.places.progress)(
            "Building the guest's program, which takes minutes the first time",
        );
        run(Command::new(rust.sysroot.join("bin/cargo"))
            .current_dir(source)
            .args(["build", "--release", "--frozen", "--target", TARGET])
            .args(["--package", PROGRAM, "--bin", PROGRAM, features, "--target-dir"])
            .arg(&target)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("CARGO_HOME", cargo_home)
            .env("CARGO_ENCODED_RUSTFLAGS", rust_flags.join("\x1f"))
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
            .env("RUSTC", rust.sysroot.join("bin/rustc"))
            .env("RUSTC_WRAPPER", "")
            .env("CC", tool("gcc-14"))
            .env("AR", tool("ar"))
            .env("CFLAGS", c_flags.join(" "))
            .env("SOURCE_DATE_EPOCH", "0")
            .stderr(Stdio::inherit()))?;
        let cargo_lock = sha256(&read(&source.join("Cargo.lock"))?);
        Ok(Self {
            bytes: read(&target.join(TARGET).join("release").join(PROGRAM))?,
            origin: Some(Origin { rustc: rust.version, cargo_lock, crates }),
        })
    }
}

struct Rust {
    version: String,
    commit: String,
    sysroot: PathBuf,
}

impl Rust {
    fn find(source: &Path, pinned: &str) -> Result<Self> {
        let ask = |argument| run_for_text(Command::new("rustc").current_dir(source).arg(argument));
        let about = ask("-vV")?;
        let field =
            |key| about.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("unknown");
        ensure!(
            field("release: ") == pinned && field("host: ") == TARGET,
            "the image is built with rustc {pinned} on {TARGET}, and this is {} on {}. \
             Run `rustup toolchain install {pinned}`, and set RUSTUP_TOOLCHAIN={pinned}",
            field("release: "),
            field("host: ")
        );
        Ok(Self {
            version: field("rustc ").into(),
            commit: field("commit-hash: ").into(),
            sysroot: ask("--print=sysroot")?.into(),
        })
    }
}

/// Downloads the crates that the program is made from, and lists them.
fn crates(source: &Path, features: &str) -> Result<Vec<Crate>> {
    #[derive(Deserialize)]
    struct CargoLock {
        package: Vec<Crate>,
    }
    let tree = run_for_text(
        Command::new("cargo")
            .current_dir(source)
            .args(["tree", "--locked", "--package", PROGRAM, "--target", TARGET, "--color=never"])
            .args([features, "--edges=normal,build", "--prefix=none", "--format=|{l}|{p} "]),
    )?;
    let locked: CargoLock = toml::from_slice(&read(&source.join("Cargo.lock"))?)?;
    let used = |mut package: Crate| {
        let id = format!("{} v{} ", package.name, package.version);
        let mut lines = tree.lines().filter_map(|line| line.strip_prefix('|')?.split_once('|'));
        let (licence, _) = lines.find(|(_, line)| format!("{line} ").starts_with(&id))?;
        package.licence = licence.replace(" / ", " OR ").replace('/', " OR ");
        Some(package)
    };
    Ok(locked.package.into_iter().filter_map(used).collect())
}
