//! The `[vm]` section of the config. `docs/deployment.md` explains each key.

use std::{fmt, net::Ipv4Addr, num::NonZeroU16, path::PathBuf, str::FromStr, time::Duration};

use anchorite_image::VcpuType;
use anchorite_text::{Size, Span, from_str};
use serde::{Deserialize, Deserializer, Serialize, de};

const MAX_VCPUS: u16 = 255;
const MIN_MEMORY: u64 = 256 << 20;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub machine: Option<Machine>,
    #[serde(deserialize_with = "vcpus")]
    pub vcpus: NonZeroU16,
    #[serde(deserialize_with = "from_str")]
    pub vcpu_type: VcpuType,
    #[serde(deserialize_with = "memory")]
    pub memory: Size,
    pub gpu: Option<PciAddress>,
    pub quote_service: QuoteService,
    pub tap: Option<Tap>,
    pub boot_timeout: Span,
    pub qemu: PathBuf,
    pub qemu_arguments: Vec<String>,
    pub scratch: PathBuf,
    pub console: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            machine: None,
            vcpus: NonZeroU16::MIN.saturating_add(1),
            vcpu_type: VcpuType::EpycV4,
            memory: Size(4 << 30),
            gpu: None,
            quote_service: QuoteService::Unix("/var/run/tdx-qgs/qgs.socket".into()),
            tap: None,
            boot_timeout: Span(Duration::from_secs(600)),
            qemu: "qemu-system-x86_64".into(),
            qemu_arguments: Vec::new(),
            scratch: ".".into(),
            console: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Machine {
    Snp,
    Tdx,
    Kvm,
    Emulated,
    /// TDX's board, firmware and ACPI tables, with no TEE.
    #[serde(rename = "emulated-tdx")]
    EmulatedTdx,
}

impl Machine {
    pub fn is_confidential(self) -> bool {
        matches!(self, Self::Snp | Self::Tdx)
    }

    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Emulated | Self::EmulatedTdx)
    }

    pub(crate) fn has_tdx_board(self) -> bool {
        matches!(self, Self::Tdx | Self::EmulatedTdx)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Snp => "SEV-SNP",
            Self::Tdx => "TDX",
            Self::Kvm => "KVM",
            Self::Emulated => "emulation",
            Self::EmulatedTdx => "emulation of TDX's board",
        })
    }
}

fn vcpus<'de, D: Deserializer<'de>>(deserializer: D) -> Result<NonZeroU16, D::Error> {
    let count = u16::try_from(i64::deserialize(deserializer)?).ok().and_then(NonZeroU16::new);
    count
        .filter(|count| count.get() <= MAX_VCPUS)
        .ok_or_else(|| de::Error::custom(format!("expected from 1 to {MAX_VCPUS} vCPUs")))
}

fn memory<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    match Size::deserialize(deserializer)? {
        // Whole huge pages, which private memory needs.
        Size(bytes @ MIN_MEMORY..) => Ok(Size(bytes >> 21 << 21)),
        _ => Err(de::Error::custom("expected at least \"256MiB\" of memory")),
    }
}

/// In the form that sysfs uses, such as `0000:41:00.0`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PciAddress(String);

impl<'de> Deserialize<'de> for PciAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_str(deserializer)
    }
}

impl FromStr for PciAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        // `lspci` leaves out the domain, and `nvidia-smi` gives it eight digits.
        let text = match text.len() {
            7 => format!("0000:{text}"),
            16 => text.strip_prefix("0000").unwrap_or(&text).into(),
            _ => text,
        };
        let shape: String =
            text.chars().map(|c| if c.is_ascii_hexdigit() { 'x' } else { c }).collect();
        let fits = shape == "xxxx:xx:xx.x" && !text.contains('x');
        fits.then_some(Self(text)).ok_or("expected a PCI address, such as \"0000:41:00.0\"")
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where Intel's quote generation service listens.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum QuoteService {
    Unix(String),
    Vsock { cid: u32, port: u32 },
}

impl TryFrom<String> for QuoteService {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let vsock = |address: &str| {
            let (cid, port) = address.split_once(':')?;
            Some(Self::Vsock { cid: cid.parse().ok()?, port: port.parse().ok()? })
        };
        let service = match text.trim().split_once(':') {
            Some(("unix", path)) if path.starts_with('/') => Some(Self::Unix(path.into())),
            Some(("vsock", address)) => vsock(address),
            _ => None,
        };
        service.ok_or("expected \"unix:/PATH\" or \"vsock:CID:PORT\"")
    }
}

/// A tap device that exists already, and the guest's place on its network.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tap {
    #[serde(deserialize_with = "interface")]
    pub name: String,
    #[serde(deserialize_with = "from_str")]
    pub address: Subnet,
    pub gateway: Option<Ipv4Addr>,
}

fn interface<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?.trim().to_owned();
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    (plain && (1..16).contains(&name.len()))
        .then_some(name)
        .ok_or_else(|| de::Error::custom("expected an interface's name, such as \"tap0\""))
}

/// An address, and the length of its network's prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Subnet(pub Ipv4Addr, pub u8);

impl FromStr for Subnet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(address, bits): (&str, &str)| {
            Some(Self(
                address.parse().ok()?,
                bits.parse().ok().filter(|bits| (1..=31).contains(bits))?,
            ))
        };
        let subnet = text.trim().split_once('/').and_then(parse);
        subnet.ok_or("expected an IPv4 address and its prefix, such as \"192.0.2.10/24\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: &str = "machine = 'snp'\nvcpus = 8\nvcpu_type = 'EPYC-Genoa'\nmemory = '16GB'\n\
        gpu = '00000000:4A:00.0'\nquote_service = 'vsock:2:4050'\n\
        [tap]\nname = 'tap0'\naddress = '192.0.2.10/24'\ngateway = '192.0.2.1'\n";

    fn parse(text: &[u8]) -> Result<Settings, String> {
        anchorite_text::from_toml(text).map_err(|error| error.to_string())
    }

    #[test]
    fn values_are_read_as_people_write_them_and_mistakes_are_named() {
        let settings = parse(FULL.as_bytes()).unwrap();
        assert_eq!(settings.gpu.unwrap().to_string(), "0000:4a:00.0");
        assert_eq!(settings.memory.0 % (2 << 20), 0);
        assert_eq!(settings.quote_service, QuoteService::Vsock { cid: 2, port: 4050 });
        for (line, expected) in [
            ("vcpus = 0", "from 1 to 255"),
            ("memory = 512", "at least"),
            ("gpu = '41:00.0,x-vga=on'", "a PCI address"),
            ("gpu = 'xx:xx.x'", "a PCI address"),
            ("quote_service = 'qgs.socket'", "unix:/PATH"),
            ("tap = { name = 'a,script=/x', address = '192.0.2.1/24' }", "an interface's name"),
            ("tap = { name = 'tap0', address = '192.0.2.1' }", "its prefix"),
            ("vcpu = 2", "the nearest is `vcpus`"),
        ] {
            let error = parse(line.as_bytes()).unwrap_err();
            assert!(error.contains(expected), "{line}: {error}");
        }
    }

    #[test]
    fn damaged_settings_never_panic_or_pass_a_comma_to_qemu() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..3000 {
            let mut text = FULL.as_bytes().to_vec();
            text[rng.usize(..FULL.len())] = if rng.bool() { b',' } else { rng.u8(..) };
            if let Ok(Settings { gpu, tap, .. }) = parse(&text) {
                assert!(gpu.is_none_or(|gpu| !gpu.0.contains(',')));
                assert!(tap.is_none_or(|tap| !tap.name.contains(',')));
            }
        }
    }
}
