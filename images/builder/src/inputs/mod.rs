//! The image's pinned inputs: choosing, downloading and unpacking them.

mod apt;
mod lock;
mod recipe;
mod tree;

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anchorite_files::parse;
use anchorite_protocol::sha256;
use anchorite_text::Hex;
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY;

use crate::system::{hash_file, make_folder, run, sha256_file, write};

pub use lock::{Lock, Pin};
pub use recipe::{Input, Recipe};
pub(crate) use tree::{LIBRARIES, LOADER};

pub const DEFAULT_MIRROR: &str = "http://deb.debian.org";
pub const DEFAULT_SNAPSHOT: &str = "https://snapshot.debian.org";
pub const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Where a build finds and keeps things. Only the source and the lock shape the image.
pub struct Places {
    pub source: PathBuf,
    pub lock: PathBuf,
    pub cache: PathBuf,
    /// The address above `debian/`.
    pub mirror: String,
    /// Asked for a file that the mirror has dropped.
    pub snapshot: Option<String>,
    /// Told of each slow step.
    pub progress: fn(&str),
}

/// Pinned versions that can no longer be had.
#[derive(Debug, thiserror::Error)]
#[error(
    "the lock file is stale: the mirror has dropped {}, and {snapshot}. To reproduce this \
     measurement, use a --mirror, --snapshot or --cache that has them. To move to current \
     versions, which changes the measurement, run `anchorite image lock`",
    packages.join(", ")
)]
pub struct Stale {
    pub packages: Vec<String>,
    snapshot: String,
}

impl Places {
    fn recipe(&self) -> Result<Recipe> {
        let path = self.source.join("images/image.toml");
        ensure!(path.exists(), "there is no {}: give --source the source tree", path.display());
        parse(&path, Recipe::from_file)
    }

    /// Pins what Debian offers now. Returns the packages that changed, such as "+ libc6 2.41-12".
    pub fn refresh_lock(&self, keyring: &Path) -> Result<Vec<String>> {
        let recipe = self.recipe()?;
        (self.progress)("Fetching Debian's signed indexes");
        let suites = recipe.inputs.values().flat_map(|selection| &selection.suites).collect();
        let apt = apt::Apt::update(&self.mirror, keyring, suites)?;
        let mut pins = BTreeMap::new();
        for (&input, selection) in &recipe.inputs {
            let pin = |apt::Offer { name, version, path, sha256 }| {
                let url = format!("{}/{path}", self.mirror);
                ensure!(self.fetch(&url, sha256)?, "the index lists {url}, which is not there");
                let sha1 = hash_file(&SHA1_FOR_LEGACY_USE_ONLY, &self.cached(sha256))?;
                Ok(Pin { name, version, path, sha256, sha1 })
            };
            pins.insert(input, apt.select(selection)?.into_iter().map(pin).collect::<Result<_>>()?);
        }
        let (old, new) =
            (parse(&self.lock, Lock::from_file).ok(), Lock::new(recipe.inputs_digest(), pins));
        let save = || -> Result<()> {
            let path = std::path::absolute(&self.lock)?;
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            file.write_all(new.to_file()?.as_bytes())?;
            file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
            Ok(file.persist(path).map(drop)?)
        };
        save().with_context(|| format!("cannot write {}", self.lock.display()))?;
        Ok(changes(old.as_ref(), &new))
    }

    fn cached(&self, sha256: Hex<32>) -> PathBuf {
        self.cache.join(format!("packages/{sha256}.deb"))
    }

    /// Brings a file into the cache, or returns false if the server has none.
    fn fetch(&self, url: &str, expected: Hex<32>) -> Result<bool> {
        let path = self.cached(expected);
        if sha256_file(&path).is_ok_and(|found| found == expected) {
            return Ok(true);
        }
        let folder = self.cache.join("packages");
        let staging = fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempdir_in(&folder))
            .with_context(|| format!("cannot write {}", folder.display()))?;
        let download = staging.path().join("download");
        if !apt::download(url, &download)? {
            return Ok(false);
        }
        let found = sha256_file(&download)?;
        ensure!(found == expected, "{url} has SHA-256 {found}, and not the pinned {expected}");
        fs::rename(download, path)?;
        Ok(true)
    }
}

fn changes(old: Option<&Lock>, new: &Lock) -> Vec<String> {
    let pins = |lock: &Lock| lock.pins.values().flatten().cloned().collect();
    let (old, new): (std::collections::BTreeSet<Pin>, _) =
        (old.map(pins).unwrap_or_default(), pins(new));
    let describe = |pin: &Pin| {
        format!("{} {} {}", if new.contains(pin) { '+' } else { '-' }, pin.name, pin.version)
    };
    old.symmetric_difference(&new).map(describe).collect()
}

/// A recipe with the lock that was made from it.
pub struct Inputs {
    pub(crate) places: Places,
    pub(crate) recipe: Recipe,
    pub(crate) lock: Lock,
}

impl Inputs {
    pub fn open(mut places: Places) -> Result<Self> {
        let (recipe, lock) = (places.recipe()?, parse(&places.lock, Lock::from_file)?);
        ensure!(
            lock.inputs_digest == recipe.inputs_digest(),
            "the inputs in images/image.toml have changed since {} was made: run `anchorite image lock`",
            places.lock.display()
        );
        places.source = places.source.canonicalize()?;
        places.cache = fs::create_dir_all(&places.cache)
            .and_then(|()| places.cache.canonicalize())
            .with_context(|| format!("cannot write {}", places.cache.display()))?;
        Ok(Self { places, recipe, lock })
    }

    /// Fills the cache with every pinned package, and returns their number.
    pub fn fetch_all(&self) -> Result<usize> {
        self.fetch(&self.lock.pins.keys().copied().collect::<Vec<_>>())
    }

    /// Fails with [`Stale`], naming them all, if some are gone.
    pub(crate) fn fetch(&self, inputs: &[Input]) -> Result<usize> {
        let (places, pins) = (&self.places, self.lock.pins_of(inputs)?);
        let missing = pins.iter().filter(|pin| !places.cached(pin.sha256).exists()).count();
        if missing > 0 {
            (places.progress)(&format!("Downloading {missing} of {} packages", pins.len()));
        }
        let mut stale = Stale { packages: Vec::new(), snapshot: "no snapshot is in use".into() };
        let mut snapshot = places.snapshot.as_ref();
        for pin in &pins {
            if places.fetch(&format!("{}/{}", places.mirror, pin.path), pin.sha256)? {
                continue;
            }
            match snapshot.map(|url| places.fetch(&format!("{url}/file/{}", pin.sha1), pin.sha256))
            {
                Some(Ok(true)) => continue,
                Some(Ok(false)) => stale.snapshot = "the snapshot has no copy".into(),
                Some(Err(error)) => {
                    (stale.snapshot, snapshot) = (format!("the snapshot failed ({error:#})"), None);
                }
                None => {}
            }
            stale.packages.push(format!("{} {}", pin.name, pin.version));
        }
        if stale.packages.is_empty() { Ok(pins.len()) } else { Err(stale.into()) }
    }

    /// Unpacks into one folder. Each package is checked against its pin first, cached or not.
    pub(crate) fn unpack(&self, inputs: &[Input], into: &Path) -> Result<()> {
        self.fetch(inputs)?;
        for pin in self.lock.pins_of(inputs)? {
            run(Command::new("dpkg-deb")
                .arg("--extract")
                .arg(self.places.cached(pin.sha256))
                .arg(into))?;
        }
        Ok(())
    }

    /// A folder of runnable programs. It is kept in the cache, since cargo rebuilds if it moves.
    pub(crate) fn tools(&self, inputs: &[Input]) -> Result<PathBuf> {
        let digests = self.lock.pins_of(inputs)?.into_iter().flat_map(|pin| pin.sha256.0);
        let key = sha256(&digests.collect::<Vec<u8>>()).to_string();
        let folder = self.places.cache.join(format!("tools-{}", &key[..16]));
        let made = make_folder(&folder, |root| {
            self.unpack(inputs, root)?;
            tree::make_runnable(root)
        });
        // An earlier build, or one that runs now, may have made it.
        if folder.join("usr").exists() { Ok(folder) } else { made.map(|()| folder) }
    }

    /// Makes `out/bin/qemu-system-x86_64`. The folder can be moved.
    pub fn unpack_qemu(&self, out: &Path) -> Result<()> {
        make_folder(out, |root| {
            self.unpack(&[Input::Qemu], root)?;
            tree::make_runnable(root)?;
            let script = format!(
                "#!/bin/sh\nself=$(readlink -f \"$0\")\nroot=${{self%/bin/*}}\n\
                 export QEMU_MODULE_DIR=\"$root/{LIBRARIES}/qemu\"\n\
                 exec \"$root/usr/bin/qemu-system-x86_64\" \
                 -L \"$root/usr/share/qemu\" -L \"$root/usr/share/seabios\" \"$@\"\n"
            );
            write(&root.join("bin/qemu-system-x86_64"), script, 0o755)
        })
    }
}
