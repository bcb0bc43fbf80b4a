//! A policy that trusts a publisher, and lists no measurement.

use anchorite_protocol::Hex;
use anchorite_verify::*;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};

use crate::scene::{ACCEPTED, AMD, INTEL, NOW, Scene, codes, now};

pub const TRUSTED: u8 = 1;
const FOREIGN: u8 = 2;
const OTHER: Hex<48> = Hex([9; 48]);

fn pair(seed: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
}

pub fn key(seed: u8) -> Hex<32> {
    Hex(pair(seed).public_key().as_ref().try_into().unwrap())
}

pub fn registers() -> TdxMeasurement {
    let Measurement::Tdx(registers) = INTEL.measurement() else { panic!("not TDX") };
    registers
}

pub fn signed(seed: u8, change: impl FnOnce(&mut Release)) -> String {
    let TdxMeasurement { mrtd, rtmr1, rtmr2, .. } = registers();
    let mut release = Release {
        number: 7,
        expires: Time(NOW.0 + 1),
        snp: vec![Hex([8; 48]), AMD.measurement().launch_digest()],
        tdx: vec![TdxImage { mrtd, rtmr1, rtmr2 }],
        rtmr0: vec![Hex([8; 48])],
    };
    change(&mut release);
    let signature = pair(seed).sign(&release.signed_bytes());
    release.to_file(key(seed), Hex(signature.as_ref().try_into().unwrap()))
}

fn good() -> String {
    signed(TRUSTED, |_| {})
}

fn staple(scene: &mut Scene, text: String) -> &mut Scene {
    scene.tamper(move |attestation| attestation.release = Some(text.clone()))
}

fn changed(scene: &mut Scene, change: impl FnOnce(&mut Release)) -> &mut Scene {
    staple(scene, signed(TRUSTED, change))
}

fn trusting(mut scene: Scene) -> Scene {
    scene.set(&format!(
        "publishers = [{{ key = '{}', min_release = 100 }}, {{ key = '{}', min_release = 7 }}]\n\
         snp.measurements = []\ntdx.measurements = []\ntdx.rtmr0 = ['{}']",
        key(3),
        key(TRUSTED),
        registers().rtmr0
    ));
    staple(&mut scene, good());
    scene
}

mod snp {
    use super::*;

    cases! { it = trusting(Scene::snp());
        an_upgrade: ACCEPTED, changed(&mut it, |release| release.number = 8);
        other_line_endings: ACCEPTED, staple(&mut it, good().replace('\n', "\r\n"));
        the_same_time_elsewhere: ACCEPTED, staple(&mut it, good().replace("T17:46:41Z", "T23:16:41+05:30"));
        another_time_elsewhere: "Signature", staple(&mut it, good().replace("T17:46:41Z", "T17:46:41-01:00"));
        a_rollback: "Rollback: release 7 or later", changed(&mut it, |release| release.number = 6);
        each_publisher_has_its_own_minimum: "Rollback", staple(&mut it, signed(3, |_| {}));
        expired: "ReleaseExpired", changed(&mut it, |release| release.expires = NOW);
        foreign: "Publisher", staple(&mut it, signed(FOREIGN, |_| {}));
        foreign_under_the_trusted_name: "Signature",
            staple(&mut it, signed(FOREIGN, |_| {}).replace(&key(FOREIGN).to_string(), &key(TRUSTED).to_string()));
        of_another_image: "NotReleased", changed(&mut it, |release| release.snp = vec![OTHER]);
        left_out: "ReleaseMissing", it.tamper(|attestation| attestation.release = None);
        garbage: "Malformed", staple(&mut it, "\u{1b}[2J".into());
        newer_format: "Malformed: version 1, not 2", staple(&mut it, "version = 2\nnew = 1".into());
        too_large: "Malformed: 64 KiB", staple(&mut it, good() + &" ".repeat(MAX_RELEASE_BYTES));
        no_publisher_is_trusted: "Measurement", it.set("publishers = []");
        a_listed_measurement_needs_no_release: ACCEPTED,
            staple(it.set(&format!("snp.measurements = ['{}']", AMD.measurement())), "junk".into());
    }
}

mod tdx {
    use super::*;

    cases! { it = trusting(Scene::tdx());
        no_rtmr0: "Rtmr0", it.set("tdx.rtmr0 = []");
        rtmr0_from_the_publisher: ACCEPTED,
            changed(it.set("tdx.rtmr0 = []"), |release| release.rtmr0 = vec![registers().rtmr0]);
        other_firmware: "NotReleased", changed(&mut it, |release| release.tdx[0].mrtd = OTHER);
        other_kernel: "NotReleased", changed(&mut it, |release| release.tdx[0].rtmr1 = OTHER);
        other_initrd: "NotReleased", changed(&mut it, |release| release.tdx[0].rtmr2 = OTHER);
        mrtd_as_an_snp_digest: "NotReleased",
            changed(&mut it, |release| release.snp = vec![release.tdx.remove(0).mrtd]);
    }
}

#[test]
fn no_change_to_a_value_keeps_the_signature() {
    let original = SignedRelease::from_file(good().as_bytes()).unwrap();
    assert!(original.is_intact());
    let (mut rng, text, mut broken) = (fastrand::Rng::with_seed(9), good(), 0);
    for _ in 0..3000 {
        let mut bytes = text.clone().into_bytes();
        let at = rng.usize(..bytes.len());
        bytes[at] = if rng.bool() { rng.u8(b'0'..=b'9') } else { rng.u8(..) };
        match SignedRelease::from_file(&bytes) {
            Ok(read) if read.is_intact() => {
                assert_eq!(
                    (read.publisher, &read.release),
                    (original.publisher, &original.release)
                );
            }
            Ok(_) => broken += 1,
            Err(_) => {}
        }
    }
    assert!(broken > 500, "{broken}");
}

#[test]
fn a_release_is_saved_and_judged_again_with_or_without_its_connection() {
    let scene = trusting(Scene::snp());
    let (mut files, policy) = (save_evidence(&scene.attestation()), scene.policy());
    for _ in 0..2 {
        let appraisal = check_evidence(&files, Some(&policy), now());
        assert_eq!(codes(&appraisal), ACCEPTED);
        assert_eq!(appraisal.to_json()["release"], 7);
        let mut without = files.clone();
        without.remove("release.toml").unwrap();
        assert_eq!(codes(&check_evidence(&without, Some(&policy), now())), "ReleaseMissing");
        files.remove("connection.json");
    }
}

#[test]
fn an_attestation_reads_with_and_without_a_release() {
    let attestation = trusting(Scene::snp()).attestation();
    let packed = postcard::to_stdvec(&attestation).unwrap();
    assert_eq!(postcard::from_bytes::<Attestation>(&packed).unwrap(), attestation);
    let mut json = serde_json::json!(attestation);
    json.as_object_mut().unwrap().remove("release").unwrap();
    let read = Attestation::from_json(json.to_string().as_bytes()).unwrap();
    assert_eq!(read, attestation.with_release(None));
}
