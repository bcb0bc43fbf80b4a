//! Cases in the folder `more`, which have no `expected.json`.

use anchorite_verify::{Files, check_evidence};

use crate::case::{evidence_dir, read_folder};

/// The codes of the refusals, and the checklist.
fn judge(name: &str, day: &str, change: impl FnOnce(&mut Files)) -> (Vec<&'static str>, String) {
    let mut files = Files::new();
    read_folder(&evidence_dir().join("more").join(name), "", &mut files);
    change(&mut files);
    let at = humantime::parse_rfc3339(&format!("{day}T00:00:00Z")).unwrap();
    let appraisal = check_evidence(&files, None, at);
    (appraisal.refusals().iter().map(|refusal| refusal.code()).collect(), appraisal.to_string())
}

fn spoil(name: &str, from: &[u8]) -> impl FnOnce(&mut Files) {
    move |files| {
        let bytes = files.get_mut(name).unwrap();
        let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
        bytes[at] ^= 1;
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn a_gpu_in_protected_pcie_mode_is_refused_as_one() {
    let (codes, checklist) = judge("gpu-mode-in-report", "2026-03-01", |_| ());
    assert!(codes == ["GpuMode", "Missing", "Missing"] && checklist.contains("Protected PCIe"));
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn a_blackwell_passes_all_but_its_manifests_which_the_case_lacks() {
    let (codes, checklist) = judge("blackwell-wrong-advice", "2026-03-01", |_| ());
    assert_eq!(codes, ["Missing", "Missing"], "{checklist}");
    for line in ["GPU chip: GB100", "GPU firmware id: 4a1cd56f", "mode: single-GPU passthrough"] {
        assert!(checklist.contains(line), "{checklist}");
    }
    let changed = judge("blackwell-wrong-advice", "2026-03-01", spoil("report.bin", b"GB100"));
    assert_eq!(changed.0, ["Signature"]);
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn a_vcek_may_come_with_its_chain() {
    let (codes, checklist) = judge("vcek-bundle", "2026-06-01", |_| ());
    assert!(codes.is_empty(), "{checklist}");
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn intels_documents_may_stay_in_their_envelope() {
    let (codes, checklist) = judge("intel-reply-unsplit", "2025-06-21", |_| ());
    assert!(codes.is_empty(), "{checklist}");
    let changed = judge("intel-reply-unsplit", "2025-06-21", spoil("collateral.json", b"UpToDate"));
    assert_eq!(changed.0, ["Signature"]);
}
