//! Every scene is also judged by an oracle. These show that it judges, and that a difference is noticed.

use anchorite_verify::save_evidence;

use crate::{
    oracles::{compare, ours, theirs},
    scene::{AMD, EXPIRED, INTEL, Scene, now, report},
};

#[test]
fn an_oracle_that_sees_other_evidence_disagrees() {
    for (scene, root) in [(Scene::snp as fn() -> Scene, AMD.root()), (Scene::tdx, INTEL.root())] {
        let good = save_evidence(&scene().attestation());
        let forged = save_evidence(&scene().tamper(|a| report(a)[0xc0] ^= 1).attestation());
        let mut other = scene();
        other.claims.wipe_delay_ms = 1;
        let other = save_evidence(&other.attestation());
        let explain = |to_us, to_them| {
            theirs(to_them, Some(root), now()).explain(&ours(to_us, Some(root), now()))
        };
        assert_eq!(explain(&good, &good), Ok(vec![]));
        assert_eq!(explain(&forged, &forged), Ok(vec![]));
        assert!(explain(&good, &forged).unwrap_err().starts_with("only one refuses (theirs)"));
        assert!(explain(&forged, &good).unwrap_err().starts_with("only one refuses (Signature)"));
        assert!(explain(&good, &other).unwrap_err().starts_with("the oracle reads"));
    }
}

#[test]
fn a_known_difference_is_explained() {
    let mut scene = Scene::snp();
    scene.snp.leaf.validity = EXPIRED;
    let files = save_evidence(&scene.attestation());
    assert_eq!(compare(&files, Some(AMD.root()), now()), ["sev checks no dates"]);
}
