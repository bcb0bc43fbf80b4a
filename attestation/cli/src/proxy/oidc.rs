//! Single sign-on: takes an OpenID provider's access token for a user.

use std::sync::Arc;

use anchorite_client::{
    Caller, Proxy,
    SignInError::{self, Invalid, NotAllowed},
};
use anyhow::{Context, Result};
use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Header, Validation,
    errors::ErrorKind,
    jwk::{Jwk, PublicKeyUse},
};
use serde_json::Value;

use super::issuer::Issuer;

const MAX_TOKEN_BYTES: usize = 32 << 10;
const NOT_SIGNED: SignInError =
    Invalid("the API key is neither an Anchorite token nor a signed access token");
const UNKNOWN_KEY: SignInError =
    Invalid("the access token was not signed by any of the issuer's keys");

#[derive(Clone, clap::Args)]
pub struct Oidc {
    /// Take the access tokens of this OpenID provider, each as its own user
    #[arg(long, value_name = "URL", requires = "oidc_audience")]
    pub oidc_issuer: Option<String>,
    /// The `aud` that an access token must have
    #[arg(long, value_name = "NAME", requires = "oidc_issuer")]
    oidc_audience: Option<String>,
    /// Take only users who are in this group. Repeat it for any of several
    #[arg(long, value_name = "NAME", requires = "oidc_issuer")]
    oidc_group: Vec<String>,
    /// The claim that names the user. Choose one that users cannot set themselves
    #[arg(long, value_name = "CLAIM", default_value = "sub", requires = "oidc_issuer")]
    oidc_user_claim: String,
    /// The claim that lists the user's groups
    #[arg(long, value_name = "CLAIM", default_value = "groups", requires = "oidc_issuer")]
    oidc_groups_claim: String,
}

impl Oidc {
    pub async fn add_to(&self, proxy: &mut Proxy) -> Result<()> {
        let Some(url) = &self.oidc_issuer else { return Ok(()) };
        let issuer = Issuer::discover(url).await.with_context(|| format!("--oidc-issuer {url}"))?;
        let rules = Arc::new(self.clone());
        proxy.sign_in_with(move |token| {
            let (rules, issuer) = (rules.clone(), issuer.clone());
            async move {
                match rules.check(&token, &issuer.keys()) {
                    // The issuer may have a new one.
                    Err(UNKNOWN_KEY) => issuer.refresh().await,
                    verdict => return verdict,
                }
                rules.check(&token, &issuer.keys())
            }
        });
        Ok(())
    }

    fn check(&self, token: &str, keys: &[Jwk]) -> Result<Caller, SignInError> {
        let header =
            (token.len() <= MAX_TOKEN_BYTES).then(|| jsonwebtoken::decode_header(token).ok());
        // Anyone could sign with a shared secret that is among published keys.
        let header = header.flatten().filter(|it| it.alg.family() != AlgorithmFamily::Hmac);
        let claims = self.claims(token, &header.ok_or(NOT_SIGNED)?, keys)?;

        let user = claims[&self.oidc_user_claim].as_str();
        let user = user.ok_or(Invalid("the access token lacks the claim that names its user"))?;
        if self.oidc_user_claim == "email" && claims["email_verified"] == false {
            return Err(Invalid("the access token's address is not verified"));
        }
        let at = claims["iat"].as_f64().ok_or(Invalid("the access token lacks `iat`"))? as u64;
        let groups = &claims[&self.oidc_groups_claim];
        let groups = groups.as_array().map_or(std::slice::from_ref(groups), Vec::as_slice);
        let is_named = |group: &Value| self.oidc_group.iter().any(|named| group == named);
        if !self.oidc_group.is_empty() && !groups.iter().any(is_named) {
            return Err(NotAllowed("the user is in no group that may use this gateway"));
        }
        Ok(Caller::SignedIn { user: user.into(), at })
    }

    fn claims(&self, token: &str, header: &Header, keys: &[Jwk]) -> Result<Value, SignInError> {
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(self.oidc_issuer.as_slice());
        validation.set_audience(self.oidc_audience.as_slice());
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        (validation.leeway, validation.validate_nbf) = (0, true);
        let may_have_signed = |key: &&Jwk| {
            (header.kid.is_none() || key.common.key_id == header.kid)
                && key.common.public_key_use != Some(PublicKeyUse::Encryption)
        };
        let keys =
            keys.iter().filter(may_have_signed).filter_map(|key| DecodingKey::from_jwk(key).ok());
        for key in keys.filter(|key| key.family() == header.alg.family()) {
            let error = match jsonwebtoken::decode(token, &key, &validation) {
                Ok(decoded) => return Ok(decoded.claims),
                Err(error) => error.into_kind(),
            };
            return Err(Invalid(match error {
                ErrorKind::InvalidSignature => continue,
                ErrorKind::ExpiredSignature => "the access token has expired",
                ErrorKind::ImmatureSignature => "the access token is not yet valid",
                ErrorKind::InvalidAudience => "the access token is for another audience",
                ErrorKind::InvalidIssuer => "the access token is from another issuer",
                ErrorKind::MissingRequiredClaim(_) => {
                    "the access token lacks `exp`, `iss` or `aud`"
                }
                _ => "the access token is malformed",
            }));
        }
        Err(UNKNOWN_KEY)
    }
}

#[cfg(test)]
mod tests {
    use data_encoding::BASE64URL_NOPAD;
    use jsonwebtoken::{Algorithm, EncodingKey};
    use serde_json::json;

    use super::*;
    use crate::keys::unix_now;

    fn rules() -> Oidc {
        Oidc {
            oidc_issuer: Some("https://login.example".into()),
            oidc_audience: Some("llm".into()),
            oidc_group: vec!["staff".into()],
            oidc_user_claim: "email".into(),
            oidc_groups_claim: "groups".into(),
        }
    }

    fn signing_key() -> EncodingKey {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        EncodingKey::from_ec_der(pair.serialized_der())
    }

    fn token(algorithm: Algorithm, key: &EncodingKey, changes: Value) -> String {
        let mut claims = json!({
            "iss": "https://login.example", "aud": ["other", "llm"], "email": "ann@example.org",
            "iat": 5, "exp": unix_now() + 600, "groups": ["x", "staff"],
        });
        let fields = claims.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&Header::new(algorithm), &claims, key).unwrap()
    }

    #[test]
    fn each_spoilt_claim_is_refused_for_its_own_reason() {
        let key = signing_key();
        let keys =
            [&signing_key(), &key].map(|it| Jwk::from_encoding_key(it, Algorithm::ES256).unwrap());
        let check = |changes| rules().check(&token(Algorithm::ES256, &key, changes), &keys);
        let signed_in = check(json!({"groups": "staff"}));
        assert!(
            matches!(signed_in, Ok(Caller::SignedIn { user, at: 5 }) if user == "ann@example.org")
        );
        for (changes, cause) in [
            (json!({"exp": unix_now() - 1}), "expired"),
            (json!({"exp": null}), "lacks `exp`"),
            (json!({"aud": null}), "lacks `exp`"),
            (json!({"iat": null}), "lacks `iat`"),
            (json!({"nbf": unix_now() + 600}), "not yet valid"),
            (json!({"aud": "other"}), "another audience"),
            (json!({"iss": "https://login.example/"}), "another issuer"),
            (json!({"email": 7}), "names its user"),
            (json!({"email_verified": false}), "not verified"),
            (json!({"groups": ["staff2"]}), "NotAllowed"),
            (json!({"groups": null}), "NotAllowed"),
        ] {
            let refusal = format!("{:?}", check(changes.clone()).err());
            assert!(refusal.contains(cause), "{changes}: {refusal}");
        }
    }

    #[test]
    fn nothing_passes_without_the_issuer_s_own_signature() {
        let (key, secret) = (signing_key(), EncodingKey::from_secret(&[7; 32]).unwrap());
        let keys = [(&key, Algorithm::ES256), (&secret, Algorithm::HS256)]
            .map(|(key, algorithm)| Jwk::from_encoding_key(key, algorithm).unwrap());
        let refusal = |token: &str| rules().check(token, &keys).err();
        let good = token(Algorithm::ES256, &key, json!({}));
        assert_eq!(refusal(&good), None);
        let payload = good.split('.').nth(1).unwrap();
        let unsigned = format!("{}.{payload}.", BASE64URL_NOPAD.encode(br#"{"alg":"none"}"#));
        assert_eq!(refusal(&unsigned), Some(NOT_SIGNED));
        assert_eq!(refusal(&token(Algorithm::HS256, &secret, json!({}))), Some(NOT_SIGNED));
        assert_eq!(refusal(&token(Algorithm::ES256, &signing_key(), json!({}))), Some(UNKNOWN_KEY));
        let mut rng = fastrand::Rng::with_seed(18);
        for at in 0..good.len() {
            let mut bytes = good.clone().into_bytes();
            bytes[at] ^= rng.u8(1..128);
            assert!(refusal(&String::from_utf8_lossy(&bytes)).and(refusal(&good[..at])).is_some());
        }
    }
}
