//! What ends an appliance whose GPU can serve no more, and what spares its driver.

use std::fs;

use anchorite_client::Error;
use anchorite_verify::{Refusal, nvidia};
use rustix::process::Signal;

use crate::{
    machine::Machine,
    support::{Rig, ask, processes, prompt, until},
};

async fn assert_ends(rig: &mut Rig, cause: &str) {
    until("the appliance says why it ends", || rig.log().contains(cause)).await;
    assert_eq!(rig.end(Signal::CONT).await.code(), Some(1));
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn an_appliance_whose_gpu_has_lost_its_ready_state_ends() {
    let mut rig = Machine { tenants: &[""], ..Machine::default() }.start();
    ask(&rig.client(0), &prompt("hi", 1)).await;
    fs::write(rig.path("lost"), "").unwrap();
    assert_ends(&mut rig, "the GPU has lost its ready state").await;
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn an_appliance_whose_keeper_has_died_ends() {
    let mut rig = Machine::default().start();
    processes::send(rig.process("probe", None).unwrap(), Signal::KILL);
    assert_ends(&mut rig, "keeps the GPU's session open has ended").await;
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn a_policy_chooses_between_the_boots_gpu_report_and_a_fresh_one() {
    let rig = Machine { tenants: &["", ""], ..Machine::default() }.start();
    let report = async |tenant| {
        let boot = rig.attested(tenant).await.unwrap().boot().clone();
        (boot.attestation().evidence.gpu.clone().unwrap().report, boot.claims().boot_ca)
    };
    assert_ne!(report(0).await, report(0).await);
    rig.edit_policy("\nrequired = false", "\nrequired = false\nfresh_report = false");
    let (first, boot_ca) = report(0).await;
    assert_eq!(first, report(1).await.0);
    assert_eq!(nvidia::Report::parse(&first).unwrap().nonce, nvidia::boot_nonce(boot_ca));
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn a_layer_that_is_skipped_is_missing_from_the_claims() {
    // `getppid`, which no list allows.
    let needy = Machine { tenants: &[""], emulator: "system_call 110", ..Machine::default() };
    needy.assert_no_boot("CUDA_ERROR_OPERATING_SYSTEM");
    Machine { settings: "skip_sandbox = ['seccomp']", ..needy }.assert_no_boot("`require_sandbox`");
    let settings = "skip_sandbox = ['seccomp']\nrequire_sandbox = []";
    let rig = Machine { settings, ..needy }.start();
    rig.edit_policy("sandbox = [", "sandbox = ['seccomp', ");
    let Err(Error::Refused(why)) = rig.attested(0).await else { panic!("it was accepted") };
    assert!(matches!(why.refusals()[..], [Refusal::Sandbox(_)]));
}
