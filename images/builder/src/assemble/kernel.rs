//! Builds the guest's kernel from Debian's source, with the config and patches in `images/kernel`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anchorite_protocol::sha256;
use anchorite_text::Hex;
use anyhow::{Context, Result, ensure};

use crate::{
    inputs::{Input, Inputs, LIBRARIES, LOADER},
    system::{file_name, files_under, make_folder, only_entry, read, run, write},
};

pub const TOOLS: [Input; 2] = [Input::Compiler, Input::KernelTools];
const MITIGATION: &str = "CONFIG_MITIGATION_";

/// A finished build, in the cache.
pub struct Kernel {
    folder: PathBuf,
    tools: PathBuf,
    /// Each file of `images/kernel` that shaped it, and its SHA-256.
    pub recipe: Vec<(String, Hex<32>)>,
}

impl Kernel {
    pub fn build(inputs: &Inputs) -> Result<Self> {
        let ours = inputs.places.source.join("images/kernel");
        let (config, mut patches) = (ours.join("config"), files_under(&ours.join("patches"))?);
        patches.retain(|path| file_name(path).ends_with(".patch"));
        let digest = |path: &PathBuf| Ok((file_name(path).into(), sha256(&read(path)?)));
        let recipe = [&config].into_iter().chain(&patches).map(digest).collect::<Result<_>>()?;

        // The steps in this file are an input too. The programs in `headers` name the tools' folder.
        let (tools, source) = (inputs.tools(&TOOLS)?, inputs.lock.pins_of(&[Input::Kernel])?);
        let key = format!("{recipe:?} {source:?} {tools:?} {}", include_str!("kernel.rs"));
        let key = sha256(key.as_bytes()).to_string();
        let folder = inputs.places.cache.join(format!("kernel-{}", &key[..16]));
        let kernel = Self { folder, tools, recipe };
        if kernel.image().exists() {
            return Ok(kernel);
        }
        (inputs.places.progress)("Building the kernel, which takes minutes the first time");
        let made = make_folder(&kernel.folder, |out| {
            let work = tempfile::tempdir_in(&inputs.places.cache)?;
            let tree = unpack(inputs, work.path())?;
            patches.iter().try_for_each(|patch| kernel.patch(&tree, patch))?;
            kernel.configure(&tree, &config)?;
            run(kernel.make(&tree)?.args(["bzImage", "modules"]))?;
            kernel.install(&tree, out)
        });
        // A build that runs beside this one may have made it.
        if kernel.image().exists() { Ok(kernel) } else { made.map(|()| kernel) }
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    /// Every option, as built.
    pub fn config(&self) -> PathBuf {
        self.headers().join(".config")
    }

    /// Holds each module, and `modules.builtin`.
    pub fn modules(&self) -> PathBuf {
        self.folder.join("modules")
    }

    /// What other modules are compiled against.
    pub fn headers(&self) -> PathBuf {
        self.folder.join("headers")
    }

    /// Such as `6.12.122-anchorite`.
    pub fn release(&self) -> Result<String> {
        let release = read(&self.headers().join("include/config/kernel.release"))?;
        Ok(String::from_utf8(release)?.trim().into())
    }

    /// The pinned `make`, with the pinned compiler, and nothing of the builder's name, time or folders.
    pub fn make(&self, folder: &Path) -> Result<Command> {
        let (tools, mut make) = (self.tools.display(), self.pinned("make"));
        let (prefix, libraries) =
            (format!("{tools}/usr/bin/x86_64-linux-gnu-"), format!("{tools}/{LIBRARIES}"));
        make.current_dir(folder).arg(format!("-j{}", thread::available_parallelism()?));
        make.args([
            format!("CROSS_COMPILE={prefix}"),
            format!("CC={prefix}gcc-14"),
            format!("HOSTCC={prefix}gcc-14 --sysroot={tools}"),
            format!("HOSTLD={prefix}ld"),
            format!("HOSTAR={prefix}ar"),
            // The build's own programs run on the pinned C library too.
            format!(
                "HOSTLDFLAGS=-Wl,--dynamic-linker={libraries}/{LOADER},--disable-new-dtags,-rpath={libraries}"
            ),
        ]);
        // The config would otherwise note which of these the builder has.
        make.args(["HOSTPKG_CONFIG", "RUSTC", "BINDGEN", "PAHOLE"].map(|it| format!("{it}=false")));
        make.env("M4", self.tools.join("usr/bin/m4"));
        make.env("BISON_PKGDATADIR", self.tools.join("usr/share/bison"));
        make.envs([
            ("SOURCE_DATE_EPOCH", "0"),
            ("KBUILD_BUILD_TIMESTAMP", "1970-01-01 00:00:00 UTC"),
            ("KBUILD_BUILD_VERSION", "1"),
            ("KBUILD_BUILD_USER", "anchorite"),
            ("KBUILD_BUILD_HOST", "anchorite"),
        ]);
        Ok(make)
    }

    fn pinned(&self, program: &str) -> Command {
        super::pinned(&self.tools, program)
    }

    fn patch(&self, tree: &Path, patch: &Path) -> Result<()> {
        let mut command = self.pinned("patch");
        command.current_dir(tree).args(["--strip=1", "--fuzz=0", "--force", "--input"]);
        run(command.arg(patch))
            .with_context(|| format!("{} does not fit this kernel", patch.display()))?;
        Ok(())
    }

    fn configure(&self, tree: &Path, ours: &Path) -> Result<()> {
        let (built, text) =
            (tree.join(".config"), |path| anyhow::Ok(String::from_utf8(read(path)?)?));
        run(self.make(tree)?.arg("allnoconfig").env("KCONFIG_ALLCONFIG", ours))?;
        // A security update can bring a new mitigation, which must not start out switched off.
        let all_off = text(&built)?;
        let kept: Vec<_> = all_off.lines().filter(|line| !line.contains(MITIGATION)).collect();
        write(&built, kept.join("\n") + "\n", 0o644)?;
        run(self.make(tree)?.arg("olddefconfig"))?;
        let (wanted, built) = (text(ours)?, text(&built)?);
        let unmet = unmet(&wanted, &built).join(", ");
        ensure!(unmet.is_empty(), "{}: this kernel does not take {unmet}", ours.display());
        Ok(())
    }

    fn install(&self, tree: &Path, out: &Path) -> Result<()> {
        let copy = |from: &str, to: &str| write(&out.join(to), read(&tree.join(from))?, 0o644);
        for object in String::from_utf8(read(&tree.join("modules.order"))?)?.lines() {
            let module = format!("{}.ko", object.trim_end_matches(".o"));
            copy(&module, &format!("modules/{module}"))?;
        }
        copy("modules.builtin", "modules/modules.builtin")?;
        let mut headers = Command::new("sh");
        headers.current_dir(tree).arg("scripts/package/install-extmod-build");
        headers.envs([("srctree", "."), ("SRCARCH", "x86"), ("CC", "same"), ("HOSTCC", "same")]);
        run(headers.arg(out.join("headers")))?;
        copy(".config", "headers/.config")?;
        copy("arch/x86/boot/bzImage", "vmlinuz")
    }
}

fn unpack(inputs: &Inputs, work: &Path) -> Result<PathBuf> {
    inputs.unpack(&[Input::Kernel], work)?;
    let archive = only_entry(&work.join("usr/src"), "linux-source-", ".tar.xz")?;
    let tree = work.join("linux");
    fs::create_dir(&tree)?;
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "--no-same-owner", "-xf"]).arg(archive);
    run(tar.arg("-C").arg(&tree))?;
    Ok(tree)
}

/// Kconfig drops a line in silence if its option is unknown, or needs another.
fn unmet<'a>(wanted: &'a str, built: &str) -> Vec<&'a str> {
    let lines =
        wanted.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.filter(|line| !built.lines().any(|built| built == *line)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_that_took_no_effect_is_named() {
        let wanted = "# Why\n\nCONFIG_A=y\nCONFIG_B=m\nCONFIG_TYPO=y\n";
        let unmet = super::unmet(wanted, "CONFIG_A=y\nCONFIG_B=y\nCONFIG_C=y\n");
        assert_eq!(unmet, ["CONFIG_B=m", "CONFIG_TYPO=y"]);
    }
}
