//! SEV-SNP's firmware floors and platform info, under each version of the policy.

use std::time::Duration;

use anchorite_simulator::SnpPlan;
use anchorite_verify::{
    check_evidence,
    pki::write::integer,
    save_evidence,
    snp::{Cpuid, Generation, Signer},
};

use crate::scene::{ACCEPTED, Scene, codes, now};

const PLATFORM_INFO: usize = 0x40;
const STEPPING: usize = 0x18a;
/// The current, reported, committed and launch TCB.
const TCBS: [usize; 4] = [0x38, 0x180, 0x1e0, 0x1f0];

impl Scene {
    fn cpu(&mut self, [family, model, stepping]: [u8; 3]) -> &mut Self {
        let generation = Cpuid { family, model, stepping }.generation().unwrap();
        self.machine(SnpPlan::new(generation, Signer::Vcek));
        self.byte(0x189, model).byte(STEPPING, stepping)
    }

    fn firmware(&mut self, snp: u8, microcode: u8) -> &mut Self {
        let snp_offset = if self.snp.report[0x188] == 0x1a { 3 } else { 6 };
        for tcb in TCBS {
            self.byte(tcb + snp_offset, snp).byte(tcb + 7, microcode);
        }
        self.certify("3.3", integer(snp.into())).certify("3.8", integer(microcode.into()))
    }
}

/// The least `snp` and `microcode`.
type Floor = (u8, u8);

/// Each CPU, with its SNP and microcode floors before and from 2026-11-10.
const FLOORS: [([u8; 3], [Floor; 2]); 7] = [
    ([0x19, 0x01, 1], [(27, 222), (31, 222)]),
    ([0x19, 0x01, 2], [(27, 71), (31, 71)]),
    ([0x19, 0x11, 1], [(27, 86), (30, 91)]),
    ([0x19, 0x11, 2], [(27, 81), (30, 91)]),
    ([0x19, 0xa0, 2], [(27, 27), (30, 31)]),
    ([0x1a, 0x02, 1], [(4, 81), (8, 118)]),
    ([0x1a, 0x11, 0], [(4, 78), (8, 78)]),
];

#[test]
fn each_cpu_is_held_to_the_bulletins_of_the_given_time() {
    let published = humantime::parse_rfc3339("2026-11-10T00:00:00Z").unwrap();
    let times = [published - Duration::from_secs(1), published];
    for (cpu, floors) in FLOORS {
        for (at, (snp, microcode)) in times.into_iter().zip(floors) {
            let verdict = |snp, microcode| {
                codes(&Scene::snp().cpu(cpu).firmware(snp, microcode).appraise_at(at))
            };
            assert_eq!(
                [verdict(snp, microcode), verdict(snp - 1, 255), verdict(255, microcode - 1)],
                [ACCEPTED, "MinimumTcb", "MinimumTcb"],
                "{cpu:x?} at {at:?}"
            );
        }
    }
}

#[test]
fn a_version_1_policy_keeps_its_floors_and_warns_of_todays() {
    for (cpu, snp) in [([0x19, 0x01, 1], 24), ([0x19, 0x11, 1], 23), ([0x1a, 0x02, 1], 4)] {
        let mut scene = Scene::snp();
        scene.version_1().cpu(cpu).warns_of(&[]);
        scene.firmware(snp, 0).warns_of(&["OutdatedTcb"]);
        scene.firmware(snp - 1, 255).gives("MinimumTcb");
    }
    let mut scene = Scene::snp();
    scene.version_1().set("snp.min_tcb.genoa.tee = 0").firmware(1, 1).warns_of(&["OutdatedTcb"]);
    Scene::snp().version_1().byte(PLATFORM_INFO, 0).warns_of(&["NoAliasCheck"]);
    Scene::snp().version_1().byte(0, 2).warns_of(&["UnknownMicrocodeFloor"]);
}

#[test]
fn an_exception_in_a_version_2_policy_draws_a_warning() {
    Scene::snp().warns_of(&[]);
    Scene::snp().set("snp.min_tcb.genoa.snp = 29").byte(0x1f6, 29).warns_of(&["OutdatedTcb"]);
    let mut scene = Scene::snp();
    scene.set("snp.min_tcb.genoa.microcode = 91").byte(STEPPING, 9);
    scene.warns_of(&["UnknownMicrocodeFloor"]);
    let mut scene = Scene::snp();
    scene.set("snp.require_alias_check = false").byte(PLATFORM_INFO, 0).warns_of(&["NoAliasCheck"]);
}

#[test]
fn the_template_pins_no_floor_and_the_simulator_meets_each() {
    for generation in Generation::ALL {
        let mut scene = Scene::snp();
        assert_eq!(scene.policy["snp"].get("min_tcb"), None);
        assert_eq!(scene.policy["tdx"].get("min_tcb_evaluation"), None);
        scene.machine(SnpPlan::new(generation, Signer::Vcek)).warns_of(&[]);
    }
}

#[test]
fn a_version_2_policy_holds_a_bare_report_to_the_floors() {
    let (mut amd, mut intel) = (Scene::snp(), Scene::tdx());
    amd.firmware(29, 91).byte(PLATFORM_INFO, 0);
    intel.tdx.tcb_info["tcbEvaluationDataNumber"] = 17.into();
    for (mut scene, refusals) in [(amd, "MinimumTcb Mitigations"), (intel, "TcbEvaluation")] {
        let mut files = save_evidence(&scene.attestation());
        files.remove("connection.json");
        let check = |scene: &Scene| codes(&check_evidence(&files, Some(&scene.policy()), now()));
        assert_eq!(check(&scene), refusals);
        assert_eq!(check(scene.version_1()), ACCEPTED);
    }
}

cases! {
    s = Scene::snp();

    a_low_reported_tcb: "MinimumTcb: reported", s.byte(0x186, 29).certify("3.3", integer(29));
    a_low_launch_tcb: "MinimumTcb: launch", s.byte(0x1f6, 29);
    a_low_committed_tcb: "MinimumTcb: committed", s.byte(0x1e6, 29);
    a_low_current_tcb: "MinimumTcb: current", s.byte(0x3e, 29);
    high_microcode_does_not_excuse_a_bootloader: "MinimumTcb",
        s.set("snp.min_tcb.genoa.bootloader = 13");
    lowering_one_floor_keeps_the_other: "MinimumTcb: snp = 29, microcode = 91",
        s.set("snp.min_tcb.genoa.snp = 29").firmware(29, 90);
    another_generations_exception: "MinimumTcb", s.set("snp.min_tcb.milan.snp = 29").firmware(29, 91);
    an_unknown_stepping: "MinimumTcb: stepping 9", s.byte(STEPPING, 9);
    a_report_that_names_no_cpu: "MinimumTcb: names no CPU", s.byte(0, 2);

    no_alias_check: "Mitigations: alias check", s.byte(PLATFORM_INFO, 0xdf);
    no_alias_check_where_version_1_asks: "Mitigations: alias check",
        s.version_1().set("snp.require_alias_check = true").byte(PLATFORM_INFO, 0);
    smt_by_default: ": unchecked  SMT is on", s.byte(PLATFORM_INFO, 0x21);
    smt_where_it_must_be_off: "Mitigations: SMT turned off",
        s.set("snp.require_smt_off = true").byte(PLATFORM_INFO, 0x21);
    smt_that_is_off: ": SMT is off", s.set("snp.require_smt_off = true").byte(PLATFORM_INFO, 0xfe);
}
