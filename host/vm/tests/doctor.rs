//! `doctor` on made-up hosts: a good one passes, and each gap fails its own check alone.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anchorite_vm::{Finding, Host, Machine, Settings, Status};
use sev::{Generation, firmware::host::SnpPlatformStatus, parser::ByteParser};
use tempfile::TempDir;

const GPU: &str = "/sys/bus/pci/devices/0000:41:00.0";
const EPYC: &str = "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 17\nstepping\t: 1\n\
                    model name\t: AMD EPYC 9124 16-Core Processor\nflags\t\t: fpu sev sev_es sev_snp\n";
const XEON: &str = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 207\n\
                    model name\t: INTEL(R) XEON(R) GOLD 5515+\nflags\t\t: fpu tdx_host_platform\n";
const SNP_ON: &str = "/sys/module/kvm_amd/parameters/sev_snp";
const TDX_ON: &str = "/sys/module/kvm_intel/parameters/tdx";
const RELEASE: &str = "/proc/sys/kernel/osrelease";

struct Tree(TempDir);

impl Tree {
    fn good(cpuinfo: &str) -> Self {
        let tree = Self(TempDir::new().unwrap());
        for (path, text) in [
            ("/proc/cpuinfo", cpuinfo),
            (if cpuinfo == EPYC { SNP_ON } else { TDX_ON }, "Y\n"),
            (RELEASE, "6.17.2-amd64\n"),
            ("/proc/meminfo", "MemTotal:       65536000 kB\n"),
            ("/proc/self/limits", "Max locked memory         unlimited    unlimited    bytes\n"),
            ("/sys/class/iommu/ivhd0", ""),
            ("/dev/kvm", ""),
            ("/dev/sev", ""),
            ("/dev/iommu", ""),
            ("/dev/vfio/devices/vfio3", ""),
            ("/var/run/tdx-qgs/qgs.socket", ""),
            (&format!("{GPU}/vendor"), "0x10de\n"),
            (&format!("{GPU}/vfio-dev/vfio3"), ""),
        ] {
            tree.write(path, text);
        }
        tree.firmware(&[]);
        tree.bind("vfio-pci");
        tree.qemu("10.1.0", "sev-snp-guest tdx-guest iommufd");
        tree.gpu_mode("on");
        tree
    }

    fn path(&self, path: &str) -> std::path::PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    fn program(&self, path: &str, script: &str) {
        self.write(path, &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.path(path), Permissions::from_mode(0o755)).unwrap();
    }

    fn qemu(&self, version: &str, objects: &str) {
        let script =
            format!("[ $1 = --version ] && echo QEMU emulator version {version} || echo {objects}");
        self.program("/qemu", &script);
    }

    fn tool() -> String {
        format!("{}/nvidia_gpu_tools.py", env::var("PATH").unwrap().split(':').next().unwrap())
    }

    fn gpu_mode(&self, mode: &str) {
        self.program(
            &Self::tool(),
            &format!("echo INFO GPU 0000:41:00.0 H100 CC mode is {mode} >&2"),
        );
    }

    fn bind(&self, driver: &str) {
        let link = self.path(&format!("{GPU}/driver"));
        let _ = fs::remove_file(&link);
        symlink(Path::new("../../drivers").join(driver), link).unwrap();
    }

    /// The stand-in for `/dev/sev` is a file with the reply to SNP_PLATFORM_STATUS: that of an
    /// up-to-date Genoa, but for the bytes at these offsets.
    fn firmware(&self, changes: &[(usize, u8)]) {
        let tcb = [12, 0, 0, 0, 0, 0, 30, 91];
        let mut status = [[1, 58, 1, 0b11, 4, 0, 0, 0], [0; 8], tcb, tcb].concat();
        changes.iter().for_each(|&(offset, value)| status[offset] = value);
        fs::write(self.path("/dev/sev"), status).unwrap();
    }

    /// As on a host whose kernel could not turn the TEE on.
    fn without_tee(&self, cpuinfo: &str) {
        self.write("/proc/cpuinfo", cpuinfo);
        [SNP_ON, TDX_ON].iter().for_each(|path| self.write(path, "N\n"));
    }

    fn examine(&self) -> (Machine, Vec<Finding>) {
        let gpu = "41:00.0".parse().ok();
        let settings = Settings { qemu: self.path("/qemu"), gpu, ..Settings::default() };
        Host(self.0.path().into()).examine(&settings, false, || {
            let is_turin = fs::read_to_string(self.path("/proc/cpuinfo"))?.contains(": 26\n");
            let generation = if is_turin { Generation::Turin } else { Generation::Genoa };
            SnpPlatformStatus::from_bytes_with(&fs::read(self.path("/dev/sev"))?, generation)
        })
    }
}

/// Spoils a good host, and expects these checks to fail, the first with this in its fix.
#[track_caller]
fn expect(cpuinfo: &str, spoil: impl Fn(&Tree), failing: &[&str], fix: &str) {
    let tree = Tree::good(cpuinfo);
    spoil(&tree);
    let mut findings = tree.examine().1;
    findings.retain(|finding| finding.status == Status::Failed);
    assert_eq!(
        findings.iter().map(|finding| finding.check).collect::<Vec<_>>(),
        failing,
        "{findings:?}"
    );
    assert!(
        findings.first().is_none_or(|first| first.fix.as_ref().unwrap().contains(fix)),
        "{findings:?}"
    );
}

fn snp_firmware_is_judged_as_a_default_policy_would() {
    let judge = |cpuinfo: &str, changes: &[(usize, u8)], status, words: &str| {
        let tree = Tree::good(EPYC);
        tree.write("/proc/cpuinfo", cpuinfo);
        tree.firmware(changes);
        let findings = tree.examine().1;
        let firmware = findings.iter().find(|finding| finding.check == "snp firmware").unwrap();
        assert!(firmware.status == status && firmware.found.contains(words), "{firmware:?}");
        assert_eq!(firmware.fix.is_none(), status == Status::Ok);
    };
    judge(EPYC, &[], Status::Ok, "accepts 1.58.4 (bootloader = 12, tee = 0, snp = 30");
    for (change, words) in [
        ((22, 29), "current TCB has snp = 29, microcode = 91, and needs snp = 30"),
        ((23, 90), "current TCB has snp = 30, microcode = 90"),
        ((30, 29), "reported TCB has snp = 29"),
        ((31, 90), "reported TCB has snp = 30, microcode = 90"),
        ((3, 0b01), "alias check"),
        ((8, 0b001), "masked"),
        ((8, 0b010), "masked"),
        ((8, 0b100), "VLEK"),
    ] {
        judge(EPYC, &[change], Status::Warning, words);
    }
    judge(&EPYC.replace(": 1\n", ": 9\n"), &[], Status::Warning, "model 0x11, stepping 9");
    // Turin lays out its TCB differently, and has other floors.
    let turin = EPYC.replace(": 25", ": 26").replace(": 17", ": 2");
    judge(&turin, &[(19, 8), (23, 118), (27, 8), (31, 118)], Status::Ok, "snp = 8");
    judge(&turin, &[(19, 7), (23, 118), (27, 7), (31, 118)], Status::Warning, "needs snp = 8");

    let tree = Tree::good(EPYC);
    tree.write("/dev/sev", "");
    let unknown = tree.examine().1.into_iter().find(|finding| finding.status != Status::Ok);
    assert_eq!(unknown.map(|it| (it.check, it.status)), Some(("snp firmware", Status::Unknown)));
    assert!(Tree::good(XEON).examine().1.iter().all(|finding| finding.check != "snp firmware"));
}

// One test, because a thread that forks while another writes a script makes that script busy.
#[test]
fn a_good_host_passes_and_each_gap_is_named_with_its_fix() {
    for (cpuinfo, machine) in [(EPYC, Machine::Snp), (XEON, Machine::Tdx)] {
        let tree = Tree::good(cpuinfo);
        let (judged, findings) = tree.examine();
        assert_eq!((judged, Host(tree.0.path().into()).tee()), (machine, Some(machine)));
        assert!(findings.iter().all(|finding| finding.status == Status::Ok), "{findings:?}");
    }

    snp_firmware_is_judged_as_a_default_policy_would();

    let rome = EPYC.replace("25", "23").replace(" sev_snp", "");
    expect(EPYC, |host| host.without_tee(&rome), &["cpu", "firmware", "kvm"], "Milan");
    expect(
        EPYC,
        |host| host.without_tee(&EPYC.replace("fpu", "hypervisor")),
        &["cpu", "kvm"],
        "bare-metal",
    );
    expect(
        EPYC,
        |host| host.without_tee(&EPYC.replace(" sev_snp", "")),
        &["firmware", "kvm"],
        "SMEE",
    );
    expect(XEON, |host| host.without_tee(&XEON.replace("207", "106")), &["cpu", "kvm"], "Xeon");
    expect(XEON, |host| host.without_tee(XEON), &["kvm"], "kvm_intel.tdx=1");
    let old_kernel = |host: &Tree| host.write(RELEASE, "6.8.0-45-generic");
    expect(XEON, |host| (old_kernel(host), host.without_tee(XEON)).0, &["kernel", "kvm"], "6.16");
    // A distribution's backport counts.
    expect(XEON, old_kernel, &[], "");

    expect(EPYC, |host| host.remove("/dev/sev"), &["sev device"], "ccp");
    expect(EPYC, |host| host.remove("/dev/kvm"), &["kvm device"], "virtualization");
    expect(EPYC, |host| host.remove("/sys/class/iommu/ivhd0"), &["iommu"], "IOMMU");
    expect(XEON, |host| host.remove("/var/run/tdx-qgs/qgs.socket"), &["quote service"], "qgsd");
    expect(
        EPYC,
        |host| host.write("/proc/meminfo", "MemTotal: 2000000 kB"),
        &["memory"],
        "vm.memory",
    );
    expect(XEON, |host| host.qemu("10.0.2", "tdx-guest iommufd"), &["qemu"], "image qemu");
    expect(XEON, |host| host.qemu("11.0.0", "sev-snp-guest iommufd"), &["qemu"], "image qemu");
    expect(EPYC, |host| host.remove("/qemu"), &["qemu"], "image qemu");

    expect(EPYC, |host| host.write(&format!("{GPU}/vendor"), "0x8086"), &["gpu"], "lspci");
    expect(EPYC, |host| host.bind("nvidia"), &["gpu"], "vfio-pci");
    expect(EPYC, |host| host.remove("/dev/vfio/devices/vfio3"), &["gpu device"], "iommufd");
    let small_limit = "Max locked memory 8388608 8388608 bytes";
    expect(EPYC, |host| host.write("/proc/self/limits", small_limit), &["locked memory"], "ulimit");
    for mode in ["off", "devtools"] {
        expect(EPYC, |host| host.gpu_mode(mode), &["gpu mode"], "--set-cc-mode=on");
    }
    let tree = Tree::good(EPYC);
    tree.remove(&Tree::tool());
    assert_eq!(
        tree.examine().1.pop().map(|mode| (mode.check, mode.status)),
        Some(("gpu mode", Status::Unknown))
    );
}
