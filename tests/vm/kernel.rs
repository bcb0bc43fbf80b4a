//! What our kernel does with a hostile host's tables, each time beside Debian's kernel.

use std::{fs, os::unix::fs::FileExt};

use anchorite_vm::acpi;
use rustix::process::Signal;

use crate::{
    machine::{
        AML_RAN, Attempt, INJECT_TABLE, NO_TEE, assert_refused, claims, console,
        extend_command_line, prepare, stock, without_a_tee, write_hostile_table,
    },
    support::{Plan, Rig, anchorite, ask, prompt, text, until},
};

/// An address in the guest's memory that neither the firmware nor the kernel would use.
const TARGET: u64 = 0x0c00_0000;
const CANARY: [u8; 16] = *b"private guest me";

/// Four vCPUs, with memory that the test can read, and a MADT whose wakeup entry names `TARGET`.
fn with_a_wakeup_entry() -> Rig {
    let vm = format!(
        "machine = 'emulated'\nvcpus = 4\nqemu_arguments = [\
         '-object', 'memory-backend-file,id=ram,size=512M,mem-path=ram,share=on', \
         '-machine', 'acpi=off,memory-backend=ram', \
         '-fw_cfg', 'name={},file=tables', '-fw_cfg', 'name={},file=loader']",
        acpi::TABLES_FILE,
        acpi::LOADER_FILE
    );
    let rig = prepare("hardware", &vm, Plan { platform: "hardware", ..Plan::default() });
    let mut tables = acpi::tables(4);
    let madt = tables.iter_mut().find(|table| table.signature == "APIC").unwrap();
    madt.body.extend([[0x10, 16, 0, 0, 0, 0, 0, 0], TARGET.to_le_bytes()].concat());
    for (name, bytes) in ["tables", "loader"].into_iter().zip(acpi::pack(&tables)) {
        fs::write(rig.path(name), bytes).unwrap();
    }
    let memory = fs::File::create(rig.path("ram")).unwrap();
    memory.set_len(512 << 20).and_then(|()| memory.write_all_at(&CANARY, TARGET)).unwrap();
    extend_command_line(&rig, &format!("nokaslr memmap=4K${TARGET:#x} loglevel=7"));
    rig
}

fn at_the_target(rig: &Rig) -> [u8; 16] {
    let mut bytes = [0; 16];
    fs::File::open(rig.path("ram")).unwrap().read_exact_at(&mut bytes, TARGET).unwrap();
    bytes
}

#[test]
#[ignore = "needs QEMU and the images"]
fn a_wakeup_entry_in_the_madt_is_ignored_and_every_vcpu_starts() {
    let rig = with_a_wakeup_entry();
    assert_refused(&rig, NO_TEE);
    let console = console(&rig);
    assert!(console.contains("Ignoring the MADT's wakeup entry"), "{console}");
    assert!(console.contains("Brought up 1 node, 4 CPUs"), "{console}");
    assert_eq!(at_the_target(&rig), CANARY);
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn control_debians_kernel_writes_where_the_wakeup_entry_says() {
    let rig = with_a_wakeup_entry();
    fs::copy(stock("vmlinuz"), rig.path("image/vmlinuz")).unwrap();
    let _attempt = Attempt::start(&rig);
    // The command to wake a CPU, and then that CPU's id, which the host chose.
    let wakes_the_second = |bytes: [u8; 16]| bytes[..2] == [1, 0] && bytes[4..8] == [1, 0, 0, 0];
    until("the kernel writes there", || wakes_the_second(at_the_target(&rig))).await;
}

#[test]
#[ignore = "needs QEMU and the images"]
fn injected_aml_runs_under_debians_kernel_and_never_under_ours() {
    let rig = without_a_tee("hardware", INJECT_TABLE);
    write_hostile_table(&rig);
    assert_refused(&rig, NO_TEE);
    assert!(!console(&rig).contains(AML_RAN));
    fs::copy(stock("vmlinuz"), rig.path("image/vmlinuz")).unwrap();
    assert_refused(&rig, "the kernel has run the host's ACPI code");
    assert!(console(&rig).contains(AML_RAN), "{}", console(&rig));
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn a_tenant_is_served_on_tdxs_board_through_bounce_buffers() {
    let mut rig = prepare("simulated", "machine = 'emulated-tdx'", Plan::default());
    extend_command_line(&rig, "swiotlb=force loglevel=7");
    rig.start();
    claims(&rig, 0).await;
    assert_eq!(ask(&rig.client(0), &prompt("hello", 2)).await["usage"]["completion_tokens"], 2);
    rig.stop(Signal::TERM).await;
    let console = console(&rig);
    for line in ["software IO TLB: area", "NULL legacy PIC", "1 node, 2 CPUs", "stopped in order"] {
        assert!(console.contains(line), "{line}: {console}");
    }
    assert!(!console.contains("software IO TLB: tearing down"), "{console}");
}

#[test]
#[ignore = "needs QEMU and the images"]
fn nobody_is_led_to_trust_an_image_of_the_first_release_in_silence() {
    let rig = without_a_tee("hardware", "");
    assert!(anchorite(rig.folder.path(), "image keygen --out publisher.key").status.success());
    let warns = |release: u32| {
        let sign = format!(
            "image sign image --key publisher.key --release {release} --expires 1d --out {release}.toml"
        );
        ["policy init --image image --any-model", &sign].map(|command| {
            let output = anchorite(rig.folder.path(), &format!("{command} --vcpus 1"));
            assert!(output.status.success(), "{}", text(&output.stderr));
            text(&output.stderr).contains("DO NOT TRUST")
        })
    };
    assert_eq!(warns(1), [false; 2]);
    extend_command_line(&rig, "initcall_blacklist=acpi_init,erst_init");
    assert_eq!(warns(2), [true; 2]);
}
