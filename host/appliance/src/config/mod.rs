//! The operator's config file. `docs/operating.md` explains each key.

mod edit;
mod gpu;
mod model;
mod neighbours;
mod remote;
mod tenant;

use std::{
    collections::HashSet,
    net::SocketAddr,
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use anchorite_files as files;
use anchorite_protocol::{Device, Precision, SandboxLayer};
use anchorite_text::{Span, TextError, parse_address};
use anchorite_verify::SignedRelease;
use anchorite_wire::host::{self, HOST_VERSION, MAX_TENANTS, ModelOffer, Setup};
use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, de};

use crate::log;

pub use edit::Editor;
pub use gpu::{GpuConfig, Weights};
pub use model::ModelConfig;
pub use neighbours::Neighbour;
pub use remote::{LauncherKey, RemoteConfig};
pub(crate) use tenant::MIN_MEMORY;
pub use tenant::{Quotas, TenantConfig};

const CONFIG_VERSION: u32 = 1;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub version: Option<u32>,
    pub platform: Platform,
    #[serde(default, deserialize_with = "some_trimmed")]
    pub model: Option<String>,
    #[serde(default)]
    pub models: Vec<ModelConfig>,
    #[serde(default = "loopback", deserialize_with = "address")]
    pub listen: SocketAddr,
    pub device: Option<Device>,
    #[serde(default)]
    pub gpu: GpuConfig,
    pub attest_gpu: Option<bool>,
    pub simulator: Option<PathBuf>,
    pub model_name: Option<String>,
    pub precision: Option<Precision>,
    #[serde(default)]
    pub sampling_defaults: bool,
    #[serde(default)]
    pub bf16_inputs: bool,
    pub domain: Option<String>,
    pub threads: Option<NonZeroU16>,
    pub max_engines: Option<NonZeroU16>,
    pub max_pooled: Option<NonZeroU16>,
    pub read_in_step: Option<bool>,
    pub require_sandbox: Option<Vec<SandboxLayer>>,
    /// For finding the layer that a driver fails under.
    #[serde(default)]
    pub skip_sandbox: Vec<SandboxLayer>,
    /// A publisher's signed release, for the guest to staple.
    pub release: Option<PathBuf>,
    pub cgroup: Option<PathBuf>,
    /// Where the metrics and the health routes are served.
    pub monitor: Option<Address>,
    #[serde(default)]
    pub log: log::Format,
    pub admin_socket: Option<PathBuf>,
    pub usage_log: Option<PathBuf>,
    /// Whether to read the tenants again when the file changes.
    #[serde(default)]
    pub watch: bool,
    pub store: Option<StoreConfig>,
    pub collateral_cache: Option<PathBuf>,
    #[serde(default)]
    pub collateral: anchorite_collateral::Services,
    #[serde(default)]
    pub timers: Timers,
    /// Read only by `launch` and `doctor`.
    #[serde(default)]
    pub vm: anchorite_vm::Settings,
    /// Read only by `launch`.
    pub remote: Option<RemoteConfig>,
    /// For every tenant that does not set its own.
    #[serde(default)]
    pub quota: Quotas,
    #[serde(default, rename = "tenant")]
    pub tenants: Vec<TenantConfig>,
    /// Relative paths start here.
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    Hardware,
    Simulated,
    SimulatedTdx,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub enum StoreConfig {
    Folder(PathBuf),
    S3(S3Config),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3Config {
    #[serde(deserialize_with = "trimmed")]
    pub bucket: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub prefix: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timers {
    cell_idle: Option<Span>,
    hang: Option<Span>,
    engine_lease: Option<Span>,
    engine_grace: Option<Span>,
    max_backoff: Option<Span>,
    drain: Option<Span>,
    usage: Option<Span>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Address(#[serde(deserialize_with = "address")] pub SocketAddr);

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 8443).into()
}

fn trimmed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.trim() {
        "" => Err(de::Error::custom("this must not be empty")),
        text if text.contains(char::is_control) => {
            Err(de::Error::custom("this must be printable text"))
        }
        text => Ok(text.into()),
    }
}

fn some_trimmed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    trimmed(deserializer).map(Some)
}

/// An address to listen on. `localhost` is the only name, so that no lookup is needed.
fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    parse_address(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let config = files::parse(path, Self::from_file)?;
        Ok(Self { folder: path.parent().unwrap_or(Path::new("")).into(), ..config })
    }

    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        let mut config: Self = anchorite_text::from_toml(bytes)?;
        let adapter_memory = host::Quota::default_adapter_bytes(config.on_gpu());
        config.quota.adapter_memory.get_or_insert(anchorite_text::Size(adapter_memory));
        let refuse = |message: String| Err(TextError::new(message));
        anchorite_text::check_version(
            "configs",
            config.version.unwrap_or(CONFIG_VERSION),
            CONFIG_VERSION,
        )?;
        config.check_models().map_err(TextError::new)?;
        if config.tenants.len() > MAX_TENANTS {
            return refuse(format!("there are more than {MAX_TENANTS} tenants"));
        }
        let (mut names, mut ids) = (HashSet::new(), HashSet::new());
        for tenant in &config.tenants {
            if !names.insert(&tenant.name) || !ids.insert(tenant.id()) {
                return refuse(format!(
                    "tenant `{}` repeats another's name or public key",
                    tenant.name
                ));
            }
        }
        Ok(config)
    }

    pub fn precision(&self) -> Precision {
        self.precision.unwrap_or(Precision::Bf16)
    }

    /// By default it is named after the config file, which is at `path`.
    pub fn admin_socket(&self, path: &Path) -> PathBuf {
        let name = Path::new(path.file_name().unwrap_or_default()).with_extension("sock");
        self.folder.join(self.admin_socket.as_ref().unwrap_or(&name))
    }

    pub(crate) fn usage_log(&self) -> PathBuf {
        self.folder.join(self.usage_log.as_deref().unwrap_or("usage.jsonl".as_ref()))
    }

    pub(crate) fn store(&self) -> StoreConfig {
        self.store.clone().unwrap_or(StoreConfig::Folder("blocks".into()))
    }

    /// The tenants that are not suspended.
    pub fn roster(&self) -> Vec<host::Tenant> {
        let active = self.tenants.iter().filter(|tenant| !tenant.suspended);
        active.map(|tenant| tenant.entry(&self.quota)).collect()
    }

    /// Anyone can fetch what is stapled, so no other kind of file may pass.
    pub(crate) fn release(&self) -> Result<Option<String>> {
        let checked = |bytes: &[u8]| match SignedRelease::from_file(bytes)?.is_intact() {
            true => Ok(String::from_utf8_lossy(bytes).into_owned()),
            false => Err(TextError::new("its signature does not match it")),
        };
        let read = |path: &PathBuf| files::parse(&self.folder.join(path), checked);
        self.release.as_ref().map(read).transpose().context("`release` is not a signed release")
    }

    pub fn setup(&self, first: &ModelOffer) -> Result<Setup> {
        let or =
            |span: Option<Span>, seconds| span.map_or(Duration::from_secs(seconds), |span| span.0);
        let cores =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().min(512) as u16);
        let basic = [SandboxLayer::Seccomp, SandboxLayer::Landlock, SandboxLayer::NoDumps];
        Ok(Setup {
            version: HOST_VERSION,
            model_name: first.name.clone(),
            precision: first.precision,
            compute: self.compute(),
            domain: self.domain.as_ref().map(|domain| domain.trim().to_ascii_lowercase()),
            threads: self.threads.map_or(cores, NonZeroU16::get),
            max_engines: self.max_engines.map_or(8, NonZeroU16::get),
            pooled_lanes: self.max_pooled.map_or(16, NonZeroU16::get),
            pooled_lane_bytes: self.quota.kv_bytes(),
            read_in_step: self.read_in_step.unwrap_or(true),
            require_sandbox: self.require_sandbox.clone().unwrap_or(basic.into()),
            timers: host::Timers {
                cell_idle: or(self.timers.cell_idle, 30),
                hang: or(self.timers.hang, 20),
                engine_lease: or(self.timers.engine_lease, 10),
                engine_grace: or(self.timers.engine_grace, 300),
                max_backoff: or(self.timers.max_backoff, 1),
                drain: or(self.timers.drain, 30),
                usage: or(self.timers.usage, 60),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_tenant(rest: &str) -> Result<Config, String> {
        let key = "ab".repeat(32);
        let text = format!(
            "platform = 'simulated'\nmodel = 'm'\n[quota]\nweight = 2\nkv_memory = '1GiB'\n\
             [[tenant]]\nname = 'ann'\npublic_key = '{key}'\n{rest}"
        );
        Config::from_file(text.as_bytes()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_tenant_overrides_the_shared_quota_key_by_key() {
        let config = with_tenant("quota.weight = 5").unwrap();
        let quota = config.tenants[0].entry(&config.quota).quota;
        assert_eq!((quota.weight, quota.kv_bytes, quota.concurrent_requests), (5, 1 << 30, 32));
    }

    #[test]
    fn a_file_that_is_no_signed_release_is_never_stapled() {
        let (folder, hex) = (tempfile::tempdir().unwrap(), "ab".repeat(32));
        let config = Config {
            release: Some("file".into()),
            folder: folder.path().into(),
            ..with_tenant("").unwrap()
        };
        std::fs::write(folder.path().join("file"), format!("version = 1\nsecret = '{hex}'"))
            .unwrap();
        let error = format!("{:#}", config.release().unwrap_err());
        assert!(error.contains("not a signed release") && !error.contains(&hex), "{error}");
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (rest, expected) in [
            ("isolaton = 'process'", "line 9: unknown key `isolaton`; the nearest is `isolation`"),
            ("id = 'x'", "line 9: unknown key `id`"),
            ("wipe_delay = '1ms'", "line 9: expected a delay from 1s to 1h"),
            ("quota.weight = 0", "line 9: expected a weight from 1 to 100"),
            (
                &format!("[[tenant]]\nname = 'bob'\npublic_key = '{}'", "AB".repeat(32)),
                "tenant `bob` repeats",
            ),
        ] {
            let error = with_tenant(rest).err().unwrap();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn no_break_spaces_are_spaces_and_an_empty_file_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text| {
            std::fs::write(&file, text)
                .map(|()| files::parse(file.path(), Config::from_file))
                .unwrap()
        };
        assert_eq!(
            read("platform\u{a0}= 'simulated'\nmodel =\u{a0}'m'").unwrap().model.unwrap(),
            "m"
        );
        assert!(read(" \r\n").err().unwrap().to_string().ends_with("is empty"));
    }
}
