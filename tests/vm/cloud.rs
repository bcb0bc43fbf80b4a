//! A cloud's image, booted from its disk, with a launcher that reaches it only by TCP.

use std::{fs, io::Write, net::TcpStream, process::Command, time::Duration};

use anchorite_client::Options;
use anchorite_protocol::Hex;
use anchorite_uplink::tls::{Identity, SERVER_NAME};
use rustix::process::Signal;
use rustls::{ClientConfig, crypto::aws_lc_rs::default_provider};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsConnector;

use crate::{
    machine::{change, claims, console, images},
    rented::{Rented, WAITING},
    support::{Rig, anchorite, ask, cached, choices, prompt, stream, text, until},
    tpm,
};

const SECRET: &str = "the merger closes on Friday, and nobody else may know of it before then";

fn json(rig: &Rig, arguments: &str) -> Value {
    let output = anchorite(rig.folder.path(), arguments);
    assert!(output.status.success(), "{arguments}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs QEMU and the images"]
async fn a_rented_guest_serves_across_its_launcher_s_restart_and_remembers_across_a_reboot() {
    let mut vm = Rented::prepare("cloud");
    vm.boot(&[]);
    vm.says(WAITING).await;
    strangers_learn_nothing(&vm).await;
    vm.rig.start();
    tokio::join!(claims(&vm.rig, 0), claims(&vm.rig, 1));
    let first = ask(&vm.rig.client(0), &prompt(SECRET, 4)).await;
    assert_eq!(cached(&ask(&vm.rig.client(1), &prompt(SECRET, 4)).await), 0);
    strangers_learn_nothing(&vm).await;
    a_stream_and_the_bill_outlive_the_launcher(&mut vm.rig).await;
    a_broken_connection_is_made_again(&vm).await;

    let rig = &mut vm.rig;
    rig.plan.tenants[2] = Some("");
    rig.reload().await;
    assert_eq!(claims(rig, 2).await.boot_ca, claims(rig, 0).await.boot_ca);
    assert_eq!(rig.status(2)["name"], "t2");
    let events = stream(&rig.client(1), &prompt("go on", 100)).await;
    let (chunks, ()) = tokio::join!(choices(events), rig.stop(Signal::TERM));
    assert!(chunks.unwrap().iter().any(|chunk| chunk[0]["finish_reason"] == "length"));
    let bill = json(rig, "usage check usage.jsonl --policy policy.toml --json");
    let bills = bill["tenants"].as_object().unwrap();
    assert_eq!(bills.values().map(|it| it["requests"].as_u64().unwrap()).sum::<u64>(), 5, "{bill}");
    vm.ends().await;
    let said = console(&vm.rig);
    let (_, since) = said.split_once("anchorite-init: starting the supervisor").unwrap();
    assert_eq!(since.trim(), "anchorite-init: it stopped in order");
    let wire = text(&vm.network.recorded());
    // The control: the recording has what does cross in the clear.
    assert!(
        wire.contains(SERVER_NAME) && !wire.contains(SECRET) && !wire.contains("model.safetensors")
    );

    vm.boot(&[]);
    vm.rig.start();
    claims(&vm.rig, 0).await;
    let again = ask(&vm.rig.client(0), &prompt(SECRET, 4)).await;
    assert!(cached(&first) == 0 && cached(&again) >= 64, "{again}");
    assert_eq!(again["choices"][0]["message"], first["choices"][0]["message"]);
}

async fn strangers_learn_nothing(vm: &Rented) {
    let (mut rng, address) = (fastrand::Rng::with_seed(4), ("127.0.0.1", vm.channel_port));
    for round in 0..20 {
        let garbage = std::iter::repeat_with(|| rng.u8(..)).take(500 * round);
        let start = [&[0x16, 3, 1, 2, 0, 1][..], &[]][round % 2].iter().copied();
        let _ =
            TcpStream::connect(address).unwrap().write_all(&Vec::from_iter(start.chain(garbage)));
    }
    let file = fs::read_to_string(vm.rig.path("launcher.key")).unwrap();
    let key: Hex<32> = file.split('"').nth(1).unwrap().parse().unwrap();
    // It trusts the guest, whatever it can show for itself.
    let hears = async |own: Option<Hex<32>>| {
        let config = ClientConfig::builder_with_provider(default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(Identity::of(&key).unwrap().roots);
        let config = match own.map(|own| Identity::of(&own).unwrap()) {
            Some(own) => config.with_client_auth_cert(own.chain, own.key).unwrap(),
            None => config.with_no_client_auth(),
        };
        let (tls, tcp) = (
            TlsConnector::from(std::sync::Arc::new(config)),
            tokio::net::TcpStream::connect(address),
        );
        let stream = tls.connect(SERVER_NAME.try_into().unwrap(), tcp.await.unwrap());
        stream.await.unwrap().read_u8().await.is_ok()
    };
    assert_eq!(
        [hears(None).await, hears(Some(Hex([1; 32]))).await, hears(Some(key)).await],
        [false, false, true]
    );

    let config = fs::read_to_string(vm.rig.path("anchorite.toml")).unwrap();
    fs::write(vm.rig.path("other.toml"), config.replace("launcher.key", "other.key")).unwrap();
    fs::write(vm.rig.path("other.key"), file.replace(&key.to_string(), &"1".repeat(64))).unwrap();
    let refused = anchorite(vm.rig.folder.path(), "launch --config other.toml");
    assert!(text(&refused.stderr).contains("does not have this launcher's key"), "{refused:?}");
}

async fn a_stream_and_the_bill_outlive_the_launcher(rig: &mut Rig) {
    let paced = Options { clock: Some(Duration::from_millis(200)), ..Options::default() };
    let (boot, events) = (
        claims(rig, 0).await.boot_ca,
        stream(&rig.client_with(0, paced), &prompt("go on", 150)).await,
    );
    let streaming = tokio::spawn(choices(events));
    rig.end(Signal::USR1).await;
    // Its statement is signed while no launcher listens.
    ask(&rig.client(1), &prompt("alone", 1)).await;
    tokio::time::sleep(Duration::from_secs(2)).await;

    let config = fs::read_to_string(rig.path("anchorite.toml")).unwrap();
    fs::write(rig.path("other.toml"), format!("precision = 'q8'\n{config}")).unwrap();
    let refused = anchorite(rig.folder.path(), "launch --config other.toml");
    assert!(text(&refused.stderr).contains("running with other models"), "{refused:?}");
    rig.start();
    assert!(!streaming.is_finished());
    assert!(
        streaming.await.unwrap().unwrap().iter().any(|chunk| chunk[0]["finish_reason"] == "length")
    );
    assert_eq!(claims(rig, 0).await.boot_ca, boot);
}

async fn a_broken_connection_is_made_again(vm: &Rented) {
    let count = || vm.rig.log().matches("the guest is connected again").count();
    let before = count();
    vm.network.damage_the_channel();
    until("it reconnects", || count() > before).await;
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn rtmr1_is_what_real_firmware_logs_for_the_disk_and_follows_each_byte() {
    let mut vm = Rented::prepare("cloud-hardware");
    let mut emulator = tpm::start(&vm.rig).await;
    vm.boot(&tpm::ATTACH);
    // A hardware image refuses a machine without a TEE, and says so to its launcher.
    let refused = anchorite(vm.rig.folder.path(), "launch --config anchorite.toml");
    assert!(text(&refused.stderr).contains("this image takes no simulator"), "{refused:?}");
    vm.ends().await;
    emulator.wait().unwrap();
    let logged = Command::new("python3")
        .arg("tests/image/tpm_events.py")
        .arg(vm.rig.path("tpm.log"))
        .output();
    let logged = text(&logged.unwrap().stdout);
    let rtmr1 = |rig| json(rig, "image measure image --json")["rtmr1"].take();
    // The kernel tells a host's TPM nothing, so the second register stays zero there.
    assert_eq!(logged.trim(), format!("{} {}", rtmr1(&vm.rig).as_str().unwrap(), Hex([0; 48])));
    change(&vm.rig, "image/anchorite.efi", |uki| uki[1 << 20] ^= 1);
    assert!(!logged.contains(rtmr1(&vm.rig).as_str().unwrap()));
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn no_command_line_or_initrd_from_outside_is_honoured() {
    let plain = |name| images().join("simulated").join(name).to_str().unwrap().to_owned();
    // The control is the same kernel, without the two sections.
    for (kernel, outcome) in [
        ("image/anchorite.efi".into(), WAITING),
        (plain("vmlinuz"), "unknown word `anchorite.outside`"),
    ] {
        let mut vm = Rented::prepare("cloud");
        vm.boot(&[
            "-kernel",
            &kernel,
            "-initrd",
            &plain("initrd"),
            "-append",
            "console=ttyS0 reboot=t anchorite.outside",
        ]);
        vm.says(outcome).await;
    }
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn the_gpu_volume_is_found_on_a_disk_of_its_own() {
    let mut vm = Rented::prepare("cloud-gpu");
    vm.boot(&[]);
    vm.says("mounted the GPU volume").await;
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn with_a_late_start_freed_memory_is_zeroed_and_so_is_fresh_memory() {
    let file = |name| images().join("litterer").join(name).to_str().unwrap().to_owned();
    for (word, is_left) in [("late", false), ("0", true)] {
        let mut vm = Rented::prepare("cloud");
        // Whatever was never zeroed then shows.
        fs::write(vm.rig.path("ram"), vec![0xaa; 512 << 20]).unwrap();
        let memory = "memory-backend-file,id=ram,size=512M,mem-path=ram,share=on";
        let words = format!("console=ttyS0 quiet init_on_free=1 init_on_free={word}");
        vm.boot(&[
            "-object",
            memory,
            "-machine",
            "memory-backend=ram",
            "-kernel",
            &file("vmlinuz"),
            "-initrd",
            &file("initrd"),
            "-append",
            &words,
        ]);
        vm.says("freed what was fresh").await;
        let litter = memchr::memmem::find(&fs::read(vm.rig.path("ram")).unwrap(), &[b'L'; 4096]);
        assert_eq!(litter.is_some(), is_left, "{word}");
    }
}
