//! A policy that trusts Google's firmware. `endorsement.binarypb` has Google's format and algorithms,
//! and was made with Python's `cryptography` under a test root. It endorses the simulator's MRTD, at
//! security version 2, until 2031.

use anchorite_protocol::Hex;
use anchorite_verify::{google::*, *};

use crate::{
    release::{TRUSTED, key, registers, signed},
    scene::{ACCEPTED, Scene, codes},
};

const ENDORSEMENT: &[u8] = include_bytes!("endorsement.binarypb");
const ROOT: &str = "82867cd7c6b175abbaf600a3c4a3b0aef6ade0823e76096b81acedfa8297d02c";
// Where the registers lie in a quote's body.
const MRTD: usize = 136;
const RTMR0: usize = 328;

fn endorsed(scene: &mut Scene, release: Option<String>, bytes: Vec<u8>) -> &mut Scene {
    scene.tamper(move |it| it.release = Some(staple(release.as_deref(), &bytes)))
}

fn on_google() -> Scene {
    let (mut scene, TdxMeasurement { rtmr0, rtmr1, rtmr2, .. }) = (Scene::tdx(), registers());
    scene.set(&policy_section(&[DiskImage { rtmr1, rtmr2 }]));
    scene
        .set(&format!("tdx.measurements = []\ntdx.rtmr0 = ['{rtmr0}']\ngoogle.roots = ['{ROOT}']"));
    scene.tdx.event_log = None;
    endorsed(&mut scene, None, ENDORSEMENT.into());
    scene
}

fn by_a_publisher(scene: &mut Scene, mrtd: Option<Hex<48>>) -> &mut Scene {
    scene.set(&format!(
        "google.images = []\npublishers = [{{ key = '{}', min_release = 7 }}]",
        key(TRUSTED)
    ));
    let release = mrtd.map(|mrtd| signed(TRUSTED, |release| release.tdx[0].mrtd = mrtd));
    endorsed(scene, release, ENDORSEMENT.into())
}

cases! { it = on_google();
    a_policy_that_does_not_ask_for_it: "Measurement", it.unset("google");
    another_root_than_googles: "Root: e876bc69", it.unset("google.roots");
    no_endorsement: "Missing: Google's endorsement", it.tamper(|it| it.release = None);
    other_firmware: "Collateral", it.tdx.body[MRTD] ^= 1;
    other_shape: "Rtmr0", it.tdx.body[RTMR0] ^= 1;
    other_kernel_image: "Measurement", it.tdx.body[RTMR0 + 48] ^= 1;
    other_command_line: "Measurement", it.tdx.body[RTMR0 + 96] ^= 1;
    an_extended_rtmr3: "Measurement", it.tdx.body[RTMR0 + 144] ^= 1;
    old_firmware: "MinimumTcb", it.set("google.min_firmware_svn = 3");
    a_release_for_endorsed_firmware: ACCEPTED, by_a_publisher(&mut it, Some(ENDORSED_MRTD));
    a_release_for_other_firmware: "NotReleased", by_a_publisher(&mut it, Some(Hex([9; 48])));
    no_release: "ReleaseMissing", by_a_publisher(&mut it, None);
    such_a_release_without_the_section: "NotReleased", by_a_publisher(&mut it, Some(ENDORSED_MRTD)).unset("google");
}

#[test]
fn it_says_that_google_is_trusted_and_holds_offline_until_the_signer_expires() {
    let scene = on_google();
    scene.warns_of(&["GooglesFirmware"]);
    let at = |seconds| std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
    let check =
        |time| check_evidence(&save_evidence(&scene.attestation()), Some(&scene.policy()), time);
    assert!(check(at(1_900_000_000)).accepted());
    assert!(check(at(1_930_000_000)).to_string().contains("endorsement signer to be valid"));
}

#[test]
fn no_changed_or_cut_endorsement_is_accepted() {
    let (scene, mut rng) = (on_google(), fastrand::Rng::with_seed(8));
    let (mut attestation, policy) = (scene.attestation(), scene.policy());
    for _ in 0..300 {
        let (mut bytes, at) = (ENDORSEMENT.to_vec(), rng.usize(..ENDORSEMENT.len()));
        if rng.u8(..5) == 0 {
            bytes.truncate(at)
        } else {
            bytes[at] ^= rng.u8(1..)
        }
        attestation.release = Some(staple(None, &bytes));
        assert_ne!(
            codes(&policy.appraise(&attestation, &scene.expected, crate::scene::now())),
            ACCEPTED,
            "{at}"
        );
    }
}
