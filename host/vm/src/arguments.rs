//! QEMU's command line.

use std::path::Path;

use anchorite_image::{GPU_VOLUME, INITRD, KERNEL, SNP_FIRMWARE, TDX_FIRMWARE};
use anchorite_wire::boot::{CHANNEL_PORT, GPU_DISK, MODEL_DISK};
use anyhow::{Context, Result};
use serde_json::json;

use crate::{Machine, Plan, acpi, plan::USER_NETWORK, settings::QuoteService};

/// SMT is allowed, and debugging and migration agents are not. Bit 17 must be set.
const SNP_POLICY: &str = "0x30000";
/// Where every processor with SEV-SNP keeps the encryption bit. QEMU checks it against the host.
const C_BIT: u8 = 51;
/// A confidential guest's devices must go through its bounce buffers.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
/// Room for a data-centre GPU's memory window, in MiB.
const GPU_WINDOW: u32 = 512 << 10;
/// The firmware measures the machine's name and the processor's id into RTMR0, through SMBIOS.
const TDX_MACHINE: &str = "pc-q35-10.1";
const TDX_PROCESSOR_ID: u32 = 0x806f8;

#[derive(Default)]
struct Words(Vec<String>);

impl Words {
    fn add(&mut self, option: &str, value: impl ToString) {
        self.0.extend([option.into(), value.to_string()]);
    }

    fn disk(&mut self, serial: &str, path: &str) {
        let file = json!({"driver": "file", "node-name": serial, "filename": path, "read-only": true, "locking": "off"});
        self.add("-blockdev", file);
        self.add("-device", format!("virtio-blk-pci,drive={serial},serial={serial},{VIRTIO}"));
    }
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))
}

impl Plan {
    /// The program and its arguments. It takes the channel on standard input, and on these
    /// descriptors the model disk and the [`Self::acpi_files`]. The console is its standard output.
    pub fn command(&self, model_descriptor: i32, acpi_descriptors: &[i32]) -> Result<Vec<String>> {
        let (settings, image) = (&self.settings, &self.image);
        let mut words = Words(vec![text(&settings.qemu)?.into()]);
        // The guest runs no ACPI code, so it ends with a reset.
        words.0.extend(["-nodefaults", "-no-user-config", "-no-reboot"].map(String::from));
        words.add("-display", "none");
        words.add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny");
        words.add("-smp", settings.vcpus);
        words.add("-m", format!("{}M", settings.memory.0 >> 20));
        self.machine(&mut words)?;

        let is_tdx = self.machine.has_tdx_board();
        if is_tdx {
            words.add("-smbios", format!("type=4,processor-id={TDX_PROCESSOR_ID:#x}"));
            for (name, file) in [acpi::TABLES_FILE, acpi::LOADER_FILE].iter().zip(acpi_descriptors)
            {
                words.add("-fw_cfg", format!("name={name},file=/proc/self/fd/{file}"));
            }
        }
        let firmware = if is_tdx { TDX_FIRMWARE } else { SNP_FIRMWARE };
        for (option, file) in [("-bios", firmware), ("-kernel", KERNEL), ("-initrd", INITRD)] {
            words.add(option, text(&image.path(file))?);
        }
        words.add("-append", image.cmdline());

        words.add("-chardev", "file,id=console,path=/dev/stdout,append=on");
        words.add("-serial", "chardev:console");
        words.add("-chardev", "socket,id=channel,fd=0");
        words.add("-device", format!("virtio-serial-pci,max_ports=2,{VIRTIO}"));
        words.add("-device", format!("virtserialport,chardev=channel,name={CHANNEL_PORT}"));
        words.add("-netdev", self.netdev());
        words.add("-device", format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}"));
        words.disk(MODEL_DISK, &format!("/proc/self/fd/{model_descriptor}"));
        if image.has_gpu() {
            words.disk(GPU_DISK, text(&image.path(GPU_VOLUME))?);
        }
        if let Some(gpu) = &settings.gpu {
            words.add("-object", "iommufd,id=iommu");
            words.add("-device", "pcie-root-port,id=slot,bus=pcie.0,chassis=1");
            words.add("-device", format!("vfio-pci,host={gpu},bus=slot,iommufd=iommu,rombar=0"));
            words.add("-fw_cfg", format!("name=opt/ovmf/X-PciMmio64Mb,string={GPU_WINDOW}"));
        }
        words.0.extend(settings.qemu_arguments.iter().cloned());
        Ok(words.0)
    }

    /// None where QEMU writes the tables.
    pub(crate) fn acpi_files(&self) -> Vec<Vec<u8>> {
        let tables = || acpi::pack(&acpi::tables(self.settings.vcpus.get() as u8)).into();
        self.machine.has_tdx_board().then(tables).unwrap_or_default()
    }

    fn machine(&self, words: &mut Words) -> Result<()> {
        let absent = "vmport=off,smm=off,sata=off,smbus=off";
        let board = match self.machine.has_tdx_board() {
            true => format!("{TDX_MACHINE},{absent},pic=off,hpet=off,acpi=off"),
            false => format!("q35,{absent}"),
        };
        let confidential = format!("{board},accel=kvm,confidential-guest-support=tee");
        match self.machine {
            Machine::Snp => {
                words.add("-machine", confidential);
                words.add("-cpu", format!("{},host-phys-bits=on", self.settings.vcpu_type));
                let launch = format!("policy={SNP_POLICY},cbitpos={C_BIT},reduced-phys-bits=1");
                words.add("-object", format!("sev-snp-guest,id=tee,{launch},kernel-hashes=on"));
            }
            Machine::Tdx => {
                words.add("-machine", format!("{confidential},kernel-irqchip=split"));
                words.add("-cpu", "host");
                let socket = match &self.settings.quote_service {
                    QuoteService::Unix(path) => json!({"type": "unix", "path": path}),
                    QuoteService::Vsock { cid, port } => {
                        json!({"type": "vsock", "cid": cid.to_string(), "port": port.to_string()})
                    }
                };
                words.add("-object", json!({"qom-type": "tdx-guest", "id": "tee", "quote-generation-socket": socket}));
            }
            Machine::EmulatedTdx => {
                words.add("-machine", format!("{board},accel=tcg"));
                words.add("-cpu", "max");
            }
            Machine::Kvm | Machine::Emulated => {
                let (accelerator, cpu) =
                    if self.machine == Machine::Kvm { ("kvm", "host") } else { ("tcg", "max") };
                words.add("-machine", format!("{board},accel={accelerator}"));
                words.add("-cpu", cpu);
                self.kernel_hashes(words)?;
            }
        }
        Ok(())
    }

    /// The firmware boots nothing without the table of hashes that QEMU writes for SEV-SNP alone.
    fn kernel_hashes(&self, words: &mut Words) -> Result<()> {
        let (start, table) = self.image.snp_hashes_table()?;
        for (address, bytes) in (start..).step_by(8).zip(table.chunks(8)) {
            let data = bytes.iter().rev().fold(0, |data, byte| data << 8 | u64::from(*byte));
            // QEMU takes a value of zero for none, and the memory starts as zeros.
            if data != 0 {
                words.add("-device", format!("loader,addr={address:#x},data={data:#x},data-len=8"));
            }
        }
        Ok(())
    }

    fn netdev(&self) -> String {
        match &self.settings.tap {
            Some(tap) => format!("tap,id=net,ifname={},script=no,downscript=no", tap.name),
            // With `restrict`, the guest can open no connection of its own.
            None => format!(
                "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:{}-:{}",
                self.listen, USER_NETWORK.port
            ),
        }
    }
}
