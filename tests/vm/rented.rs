//! A stand-in for a rented VM: QEMU with NVMe disks and stock firmware, which no launcher starts.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command},
};

use crate::{
    machine::{console, copy_image, stock},
    network::Network,
    support::{Plan, Rig, anchorite, until},
};

pub const WAITING: &str = "waiting for a launcher at 10.0.2.15:8442";

const LAUNCH: &[&str] = &["sh", "-c", r#"shift; exec "$0" launch "$@""#];

pub struct Rented {
    pub rig: Rig,
    pub channel_port: u16,
    pub network: Network,
    qemu: Option<Child>,
}

impl Rented {
    /// `flavour` names a folder in `VM_IMAGES`.
    pub fn prepare(flavour: &str) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, channel_port] = listeners.map(|it| it.local_addr().unwrap().port());
        let settings = format!(
            "timers = {{ hang = '5m', drain = '5m', cell_idle = '1h', usage = '1s' }}\n\
             remote = {{ address = '127.0.0.1:{channel_port}', key = 'launcher.key' }}"
        );
        let tenants = vec![Some(""), Some("traffic_shaping = 'none'"), None];
        let mut rig = Rig::prepare(Plan { settings, tenants, wrapper: LAUNCH, ..Plan::default() });
        rig.port = port;
        rig.write_config();
        copy_image(&rig, flavour);
        let made =
            anchorite(rig.folder.path(), "key-disk --key launcher.key --out image/key-disk.tar.gz");
        assert!(made.status.success(), "{made:?}");
        Self { network: Network::between(&rig), rig, channel_port, qemu: None }
    }

    pub fn boot(&mut self, more: &[&str]) {
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(&self.rig.folder).arg("-bios").arg(stock("OVMF.fd"));
        let (port, channel) = (self.rig.port, self.channel_port);
        let mut words = format!(
            "-nodefaults -no-reboot -display none -machine q35,accel=tcg -cpu max -smp 2 -m 512M \
             -serial file:console -device virtio-net-pci,netdev=card,romfile= \
             -netdev stream,id=card,addr.type=unix,addr.path=card \
             -netdev stream,id=far,addr.type=unix,addr.path=far -netdev hubport,id=a,hubid=0,netdev=far \
             -netdev user,id=user,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:{port},hostfwd=tcp:127.0.0.1:{channel}-:8442 \
             -netdev hubport,id=b,hubid=0,netdev=user -device nvme,id=disks,serial=disks"
        );
        // As on Google's machines, each disk is a namespace of one controller.
        for disk in ["disk", "key-disk", "gpu-disk"] {
            let packed = self.rig.path(&format!("image/{disk}.tar.gz"));
            if packed.exists() {
                fs::create_dir_all(self.rig.path(disk)).unwrap();
                let mut tar = Command::new("tar");
                assert!(
                    tar.arg("-xf")
                        .arg(packed)
                        .arg("-C")
                        .arg(self.rig.path(disk))
                        .status()
                        .unwrap()
                        .success()
                );
                words += &format!(
                    " -drive if=none,id={disk},format=raw,file={disk}/disk.raw -device nvme-ns,drive={disk}"
                );
            }
        }
        self.qemu = Some(qemu.args(words.split(' ')).args(more).spawn().unwrap());
    }

    pub async fn says(&mut self, words: &str) {
        let qemu = self.qemu.as_mut().unwrap();
        until(words, || qemu.try_wait().unwrap().is_some() || console(&self.rig).contains(words))
            .await;
        assert!(console(&self.rig).contains(words), "{}", console(&self.rig));
    }

    pub async fn ends(&mut self) {
        until("the VM ends", || self.qemu.as_mut().unwrap().try_wait().unwrap().is_some()).await;
    }
}

impl Drop for Rented {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}\n{}",
                console(&self.rig),
                fs::read_to_string(self.rig.path("log")).unwrap_or_default()
            );
        }
        let _ = self.qemu.as_mut().map(|qemu| (qemu.kill(), qemu.wait()));
    }
}
