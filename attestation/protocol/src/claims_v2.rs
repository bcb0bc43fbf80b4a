//! Claims that can grow. The first clients ignore fields that they do not know, so they are given
//! version 1 only where it is the whole truth, and otherwise a version that they refuse.

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    CLAIMS_VERSION, Claims, Device, GpuClaim, Isolation, ModelClaim, ModelKind, Platform,
    Precision, SandboxLayer, TenantId, TrafficShaping, WeightPlacement,
};

/// The newest version of the claims. This release reads and writes each from 1 up to it.
pub const NEWEST_CLAIMS_VERSION: u32 = 2;

/// As [`Claims`], but a reader refuses any field that it does not know. So a new claim is a new
/// field, which is left out wherever it does not apply.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimsV2 {
    pub version: u32,
    pub tenant: TenantId,
    pub cell_key: Hex<32>,
    pub boot_ca: Hex<32>,
    pub release: String,
    pub platform: Platform,
    /// The model of a request that names none.
    pub model: ModelClaim,
    /// All of the tenant's models, if it has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<ListedModel>,
    pub isolation: Isolation,
    /// An open set, since one more layer weakens nobody.
    pub sandbox: Vec<String>,
    pub wipe_delay_ms: u32,
    pub traffic_shaping: TrafficShaping,
    pub device: Device,
    pub weight_placement: WeightPlacement,
    pub gpu: Option<GpuClaim>,
    /// What a reader may ignore. Nothing here changes an answer or weakens a tenant.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub info: Map<String, Value>,
}

/// One of several models, with each name that leads to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListedModel {
    pub name: String,
    pub aliases: Vec<String>,
    pub kind: ModelKind,
    pub precision: Precision,
    pub digest: Hex<32>,
    pub device: Device,
}

impl ClaimsV2 {
    /// The digest of every model that can answer, each once.
    pub fn model_digests(&self) -> Vec<Hex<32>> {
        let mut digests = vec![self.model.digest];
        for model in &self.models {
            digests.extend(Some(model.digest).filter(|digest| !digests.contains(digest)));
        }
        digests
    }

    /// The text to attest, for a client that reads no version before `oldest`.
    pub fn to_json(&self, oldest: u32) -> serde_json::Result<String> {
        match self.to_v1().filter(|_| oldest <= CLAIMS_VERSION) {
            Some(claims) => serde_json::to_string(&claims),
            None => serde_json::to_string(self),
        }
    }

    /// `None` if version 1 would leave something out. It depends only on what is frozen for the
    /// boot, so it holds for connections that resume without attesting too.
    pub fn to_v1(&self) -> Option<Claims> {
        let is_whole = self.unknown_layers().is_empty() && self.models.is_empty();
        is_whole.then(|| Claims { version: CLAIMS_VERSION, ..self.known() })
    }

    /// The sandbox layers that this release has no word for.
    pub fn unknown_layers(&self) -> Vec<&String> {
        self.sandbox.iter().filter(|word| layer(word).is_none()).collect()
    }

    /// The part that version 1 has words for. A policy judges it, and [`Self::model_digests`].
    pub fn known(&self) -> Claims {
        // No `..`: a new field must not compile until `to_v1` and the policy account for it.
        let Self {
            version,
            tenant,
            cell_key,
            boot_ca,
            release,
            platform,
            model,
            isolation,
            sandbox,
            wipe_delay_ms,
            traffic_shaping,
            device,
            weight_placement,
            gpu,
            models: _,
            info: _,
        } = self.clone();
        Claims {
            version,
            tenant,
            cell_key,
            boot_ca,
            release,
            platform,
            model,
            isolation,
            sandbox: sandbox.iter().filter_map(|word| layer(word)).collect(),
            wipe_delay_ms,
            traffic_shaping,
            device,
            weight_placement,
            gpu,
        }
    }
}

/// Keeps the version, so that the claims serialise as they came.
impl From<Claims> for ClaimsV2 {
    fn from(claims: Claims) -> Self {
        Self {
            version: claims.version,
            tenant: claims.tenant,
            cell_key: claims.cell_key,
            boot_ca: claims.boot_ca,
            release: claims.release,
            platform: claims.platform,
            model: claims.model,
            models: Vec::new(),
            isolation: claims.isolation,
            sandbox: claims.sandbox.iter().map(ToString::to_string).collect(),
            wipe_delay_ms: claims.wipe_delay_ms,
            traffic_shaping: claims.traffic_shaping,
            device: claims.device,
            weight_placement: claims.weight_placement,
            gpu: claims.gpu,
            info: Map::new(),
        }
    }
}

/// By its exact spelling, where `parse` alone would trim.
fn layer(word: &str) -> Option<SandboxLayer> {
    word.parse().ok().filter(|layer: &SandboxLayer| layer.to_string() == word)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn released() -> String {
        let saved = include_str!("../../../tests/compat/408b9cb/gpu.evidence/connection.json");
        serde_json::from_str::<Value>(saved).unwrap()["claims"].as_str().unwrap().into()
    }

    fn version_2() -> Value {
        let mut claims: Value = serde_json::from_str(&released()).unwrap();
        claims["version"] = json!(2);
        claims
    }

    #[test]
    fn version_1_is_written_only_to_who_reads_it_and_only_as_the_whole_truth() {
        let mut claims: ClaimsV2 = serde_json::from_value(version_2()).unwrap();
        claims.info.insert("region".into(), json!("north"));
        assert_eq!(claims.to_json(1).unwrap(), released());
        let written = |claims: &ClaimsV2, oldest| -> ClaimsV2 {
            serde_json::from_str(&claims.to_json(oldest).unwrap()).unwrap()
        };
        assert_eq!(written(&claims, 2), claims);
        claims.sandbox.push("shadow-stack".into());
        assert_eq!(written(&claims, 1), claims);
    }

    #[test]
    fn an_unknown_field_is_refused_anywhere_but_in_info() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let name: String = (0..rng.usize(1..12)).map(|_| rng.uppercase()).collect();
            for (place, accepted) in
                [("", false), ("/model", false), ("/gpu", false), ("/info", true)]
            {
                let mut claims = version_2();
                claims["info"] = json!({});
                claims.pointer_mut(place).unwrap()[&name] = json!(rng.u32(..));
                assert_eq!(serde_json::from_value::<ClaimsV2>(claims).is_ok(), accepted, "{place}");
            }
        }
    }
}
