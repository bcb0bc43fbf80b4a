//! The wipe delay and traffic shaping, under each version of the policy.

use anchorite_protocol::TrafficShaping;
use anchorite_verify::{check_evidence, save_evidence};

use crate::scene::{ACCEPTED, Scene, codes, now};

impl Scene {
    fn delay(&mut self, milliseconds: u32) -> &mut Self {
        self.claims.wipe_delay_ms = milliseconds;
        self
    }

    fn unshaped(&mut self) -> &mut Self {
        self.claims.traffic_shaping = TrafficShaping::None;
        self
    }
}

cases! {
    s = Scene::tdx();

    a_delay_over_a_minute: "WipeDelay: at most 1m", s.delay(60_001);
    a_delay_over_a_minute_by_default: "WipeDelay", s.unset("max_wipe_delay").delay(60_001);
    a_minute_by_default: ": ok         wipe delay: 1m", s.unset("max_wipe_delay").delay(60_000);
    a_stricter_limit: "WipeDelay", s.set("max_wipe_delay = '59s'");
    a_limit_of_zero: "WipeDelay", s.set("max_wipe_delay = 0").delay(1);
    unshaped_traffic: "TrafficShaping", s.unshaped();
    unshaped_traffic_by_default: "TrafficShaping", s.unset("traffic_shaping").unshaped();
    relaxing_the_delay_keeps_shaping: "TrafficShaping", s.set("max_wipe_delay = 'any'").unshaped();
    relaxing_shaping_keeps_the_delay: "WipeDelay", s.set("traffic_shaping = 'none'").delay(60_001);
    version_1_holds_to_what_it_spells_out: "WipeDelay TrafficShaping",
        s.set("version = 1").delay(60_001).unshaped();
    version_1_shows_the_delay: ": unchecked  wipe delay: 1m", s.version_1();
    version_1_shows_the_shaping: ": unchecked  traffic shaping: fixed-size", s.version_1();
}

#[test]
fn weak_terms_that_a_policy_accepts_draw_a_warning() {
    Scene::tdx().warns_of(&[]);
    Scene::tdx().version_1().warns_of(&[]);
    Scene::tdx().set("max_wipe_delay = '1h'").delay(3_600_000).warns_of(&["LongWipeDelay"]);
    Scene::tdx().set("max_wipe_delay = 'any'").delay(u32::MAX).warns_of(&["LongWipeDelay"]);
    Scene::tdx().set("traffic_shaping = 'none'").unshaped().warns_of(&["UnshapedTraffic"]);

    let mut scene = Scene::tdx();
    scene.version_1().delay(60_001).unshaped().warns_of(&["LongWipeDelay", "UnshapedTraffic"]);
    scene.unset("version").warns_of(&["LongWipeDelay", "UnshapedTraffic"]);
}

#[test]
fn saved_evidence_with_weak_terms_is_refused_only_by_a_version_2_policy() {
    let mut scene = Scene::snp();
    let files = save_evidence(&scene.delay(3_600_000).unshaped().attestation());
    let check = |policy| codes(&check_evidence(&files, Option::as_ref(&policy), now()));
    assert_eq!(check(Some(scene.policy())), "WipeDelay TrafficShaping");
    assert_eq!(check(Some(scene.version_1().policy())), ACCEPTED);
    assert_eq!(check(None), "Simulated");
}
