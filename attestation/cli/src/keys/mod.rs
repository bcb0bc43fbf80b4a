//! Opens a key file or a credential, and fetches the keys that it keeps elsewhere.

mod kv_command;
pub mod pkcs11;
pub mod saved_list;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anchorite_client::{Client, TenantKeys};
use anchorite_files::{self as files, one_line};
use anchorite_protocol::{AccessList, Identity, KeyFile, KvKeySource, Role, Root, RootSigned};
use anyhow::{Context, Result, bail, ensure};

use crate::{connect::log, stamp::stamp};

/// A key store that is down is not waited for with each request.
const RELOAD_RETRY: Duration = Duration::from_secs(60);

pub type List = RootSigned<AccessList>;

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub fn unix_now() -> u64 {
    unix_seconds(SystemTime::now())
}

/// Reads the file, and fetches nothing.
pub fn read(path: &Path) -> Result<KeyFile> {
    ensure!(
        !path.to_string_lossy().starts_with("pkcs11:"),
        "--key takes a file; `keygen --pkcs11-module` writes one that names a key in a token"
    );
    let file = files::parse(path, KeyFile::parse)?;
    let runs_command = matches!(file.kv_key, Some(KvKeySource::Command(_)));
    let runs_code = runs_command || !matches!(file.identity, Identity::Held(_));
    ensure!(
        !runs_code || mode(path) & 0o022 == 0,
        "others can write to {0}, and so choose the code that it runs; run `chmod 600 {0}`",
        path.display()
    );
    warn_if_readable(path);
    Ok(file)
}

/// 0 for a pipe.
fn mode(path: &Path) -> u32 {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map_or(0, |file| file.mode())
}

pub fn warn_if_readable(path: &Path) {
    // The group is how a file of another's, such as a Kubernetes Secret, is given to this process.
    let is_own = fs::metadata(path).is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
    if mode(path) & if is_own { 0o044 } else { 0o004 } != 0 {
        let name = path.display();
        log::once(&format!(
            "warning: others can read {name}; run `chmod 600 {name}` [key_exposed]"
        ));
    }
}

/// The keys for a command that may lend the KV key.
pub fn load_keys(path: &Path) -> Result<TenantKeys> {
    let KeyFile { identity, kv_key, .. } = read(path)?;
    let keys = signing_keys(path, identity)?;
    Ok(match kv_key {
        Some(KvKeySource::Held(key)) => keys.with_kv_key(key),
        Some(KvKeySource::Command(command)) => {
            keys.with_kv_key(kv_command::run(&command).with_context(|| path.display().to_string())?)
        }
        _ => keys,
    })
}

/// The keys for a command that lends nothing. No KV key is fetched.
pub fn load_signing_keys(path: &Path) -> Result<TenantKeys> {
    signing_keys(path, read(path)?.identity)
}

pub fn signing_keys(path: &Path, identity: Identity) -> Result<TenantKeys> {
    match identity {
        Identity::Held(keys) => {
            let saved = saved_list::read(path, &keys.public_key())?;
            Ok(saved.into_iter().fold(keys, TenantKeys::with_access_list))
        }
        other => {
            let root = root(&other)?;
            stand_in(&root, saved_list::read(path, &root.public_key())?.as_ref())
        }
    }
}

/// Acts for the root while this process runs, so that a token signs nothing more. It never expires,
/// since a stolen gateway can put a cell's clock forward, and must still be revoked there.
pub fn stand_in(root: &Root, list: Option<&List>) -> Result<TenantKeys> {
    Ok(root.issue("(root)", Role::Gateway, (unix_now(), u64::MAX), list)?)
}

pub fn root(identity: &Identity) -> Result<Root> {
    match identity {
        Identity::Held(keys) => {
            keys.root().context("this needs the tenant's root key, and --key is a credential")
        }
        Identity::Pkcs11(public_key, place) => pkcs11::open(*public_key, place),
        _ => bail!("this release cannot use that kind of key"),
    }
}

/// After `key rotate` a running proxy must not lend the old key again. It takes a renewed
/// credential, or an access list that is put beside it, the same way.
pub fn follow_key_file(client: &Arc<Client>, path: PathBuf) {
    let stamps = |path: &Path| [path, &saved_list::path_beside(path)].map(|it| stamp(Some(it)));
    // The files as they were last read, and when to try again if that failed.
    let last = Mutex::new((stamps(&path), None));
    client.follow_keys(move || {
        let (present, (seen, retry_at)) = (stamps(&path), &mut *last.lock().ok()?);
        // A pipe has no stamp, and cannot be read twice.
        present[0]?;
        if present == *seen && retry_at.is_none_or(|at| Instant::now() < at) {
            return None;
        }
        let warn = |error: &_| log::warn("key_file_invalid", one_line(error));
        let keys = load_keys(&path).context("the keys in use are kept").inspect_err(warn).ok();
        (*seen, *retry_at) = (present, keys.is_none().then(|| Instant::now() + RELOAD_RETRY));
        keys
    });
}
