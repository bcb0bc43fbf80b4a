//! Each version of the claims, as an appliance of a later release might write it.

use serde_json::{Value, json};

use crate::scene::{ACCEPTED, Scene};

impl Scene {
    fn states(&mut self, version: u32, change: fn(&mut Value)) -> &mut Self {
        (self.claims.version, self.restate) = (version, change);
        self
    }
}

fn more_layers(claims: &mut Value) {
    claims["sandbox"] = json!(["seccomp", "shadow-stack", "landlock"]);
}

cases! {
    s = Scene::tdx();

    version_0: "Version", s.states(0, |_| ());
    version_2: ACCEPTED, s.states(2, |_| ());
    version_3: "Version: claims version 1 to 2", s.states(3, |it| it["adapters"] = json!([]));
    a_new_claim_in_version_1: "Malformed: logging", s.states(1, |it| it["logging"] = json!(true));
    a_new_claim_in_version_2: "Malformed: logging", s.states(2, |it| it["logging"] = json!(true));
    a_new_claim_of_the_model: "Malformed: draft", s.states(2, |it| it["model"]["draft"] = json!(1));
    info_in_version_1: "Malformed: info", s.states(1, |it| it["info"] = json!({}));
    a_new_layer_in_version_1: "Malformed: shadow-stack", s.states(1, more_layers);
    a_new_layer_in_version_2: ": does not know: shadow-stack", s.states(2, more_layers);
    a_new_layer_in_place_of_a_required_one: "Sandbox",
        s.states(2, |it| it["sandbox"] = json!(["seccomp", "landlock "]));
    weak_terms_in_version_2: "WipeDelay", s.states(2, |it| it["wipe_delay_ms"] = json!(60_001));
}

#[test]
fn the_verdict_shows_the_claims_as_they_were_stated() {
    let grown = |claims: &mut Value| {
        more_layers(claims);
        claims["info"] = json!({"region": "north"});
    };
    for scene in [Scene::tdx().states(1, |_| ()), Scene::tdx().states(2, grown)] {
        scene.gives(ACCEPTED);
        let stated: Value = serde_json::from_str(&scene.attestation().claims).unwrap();
        assert_eq!(scene.appraise().to_json()["claims"], stated);
    }
}
