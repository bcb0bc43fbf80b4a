//! The processor, its firmware and the kernel, each of which must offer SEV-SNP or TDX.

use rustix::{
    fs::{Access, access},
    io::Errno,
};

use super::Finding;
use crate::{Host, Machine, Settings, qemu::version_in, settings::QuoteService};

pub const CPUINFO: &str = "/proc/cpuinfo";
/// Zen 3.
const FIRST_SNP_FAMILY: u32 = 0x19;
/// Sapphire Rapids, in family 6.
const FIRST_TDX_MODEL: u32 = 0x8f;

/// What each layer must show, and how to make it so.
struct Needs {
    processor: &'static str,
    flag: &'static str,
    firmware_fix: &'static str,
    kernel: (u32, u32),
    module: &'static str,
    parameter: &'static str,
    kernel_fix: &'static str,
}

const SNP: Needs = Needs {
    processor: "an AMD EPYC 7003 (Milan) or later",
    flag: "sev_snp",
    firmware_fix: "in the BIOS, turn on SMEE, SEV-SNP and SNP memory coverage, and set the SEV-ES ASID limit above 1; \
                   boot without `iommu=pt`",
    kernel: (6, 11),
    module: "kvm_amd",
    parameter: "sev_snp",
    kernel_fix: "boot with `kvm_amd.sev_snp=1`; if `dmesg | grep SEV` shows firmware older than 1.51, update the BIOS",
};

const TDX: Needs = Needs {
    processor: "an Intel Xeon of the 5th generation or later, or a 4th with TDX",
    flag: "tdx_host_platform",
    firmware_fix: "in the BIOS, turn on TME, TME-MT, SGX, TDX and the SEAM loader, and give TDX some keys",
    kernel: (6, 16),
    module: "kvm_intel",
    parameter: "tdx",
    kernel_fix: "boot with `kvm_intel.tdx=1 nohibernate`; `dmesg | grep tdx` says why the TDX module did not start",
};

pub fn of_vendor(host: &Host) -> Machine {
    if host.field(CPUINFO, "vendor_id") == "GenuineIntel" { Machine::Tdx } else { Machine::Snp }
}

pub fn examine(host: &Host, machine: Machine, settings: &Settings) -> Vec<Finding> {
    let needs = if machine == Machine::Snp { SNP } else { TDX };
    let flags = host.field(CPUINFO, "flags");
    let has = |wanted| flags.split(' ').any(|flag| flag == wanted);
    let number = |name| host.field(CPUINFO, name).parse().unwrap_or(0);
    let name = host.field(CPUINFO, "model name");
    let suits = match machine {
        Machine::Snp => name.contains("EPYC") && number("cpu family") >= FIRST_SNP_FAMILY,
        _ => {
            name.to_lowercase().contains("xeon")
                && (number("cpu family"), number("model")) >= (6, FIRST_TDX_MODEL)
        }
    };
    // A kernel that offers it has settled every question below it, whatever its version.
    let offered = host.is_on(needs.module, needs.parameter);
    let processor = match has("hypervisor") && !offered {
        true => Finding::new("cpu", false, format!("{name}, in a VM"), "use a bare-metal host"),
        false => Finding::new("cpu", suits || offered, name, format!("use {}", needs.processor)),
    };
    let on = |on| if on { "on" } else { "off" };
    let enabled = has(needs.flag) || offered;
    let release = host.text("/proc/sys/kernel/osrelease");
    let recent = version_in(&release) >= Some(needs.kernel) || offered;
    let (major, minor) = needs.kernel;
    let parameter = format!("{}.{} is {}", needs.module, needs.parameter, on(offered));
    vec![
        processor,
        Finding::new(
            "firmware",
            enabled,
            format!("{machine} is {}", on(enabled)),
            needs.firmware_fix,
        ),
        Finding::new("kernel", recent, release, format!("install Linux {major}.{minor} or later")),
        Finding::new("kvm", offered, parameter, needs.kernel_fix),
        match machine {
            Machine::Snp => host.device("sev device", "/dev/sev", "load the module `ccp`"),
            _ => quote_service(host, &settings.quote_service),
        },
    ]
}

fn quote_service(host: &Host, service: &QuoteService) -> Finding {
    let fix = "start Intel's quote generation service (qgsd) with `port` commented out in \
               /etc/qgs.conf, and set `vm.quote_service` to its socket";
    let QuoteService::Unix(path) = service else {
        return Finding::unknown("quote service", "a vsock address is not probed", fix);
    };
    let (found, fix) = match access(host.path(path), Access::WRITE_OK) {
        Ok(()) => return Finding::new("quote service", true, path, ""),
        Err(Errno::NOENT) => (format!("there is no {path}"), fix),
        Err(_) => (format!("this user cannot open {path}"), "add this user to the group `qgsd`"),
    };
    Finding::new("quote service", false, found, fix)
}
