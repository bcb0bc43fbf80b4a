//! What a cell signs about one request and its reply. `docs/receipts.md` gives the format.

use anchorite_text::Hex;
use aws_lc_rs::{
    digest,
    rand::SystemRandom,
    signature::{
        ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, UnparsedPublicKey,
    },
};
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use crate::{TenantId, adapter, framed, random, sha256, usage::Totals};

/// The version of a receipt for a [`Route`].
pub const RECEIPT_VERSION: u32 = 1;
/// The version of a receipt for an adapter's route. Any other route's is 2. Nothing else differs.
pub const NEWEST_RECEIPT_VERSION: u32 = 3;
/// The request header that asks for a receipt, with the value `true`.
pub const RECEIPT_HEADER: &str = "anchorite-receipt";
/// Precedes the receipt in a reply that is not streamed, where it is the last member.
pub const RECEIPT_MEMBER: &str = ",\"anchorite_receipt\":";
/// Precedes the receipt in a stream, where it is a comment before the last event.
pub const RECEIPT_COMMENT: &str = ": anchorite_receipt ";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt<R = Route> {
    pub version: u32,
    pub statement: Statement<R>,
    pub signature: Hex<64>,
    /// The cell's certificate and the boot's CA, as DER in base64.
    pub certificates: [String; 2],
    /// Without them a receipt still verifies, and nobody can test a guess at its texts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salts: Option<Salts>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Statement<R = Route> {
    pub id: Hex<16>,
    pub route: R,
    /// Unix seconds on the cell's clock, which is not trusted.
    pub time: u64,
    pub tenant: TenantId,
    pub boot_ca: Hex<32>,
    pub model_digest: Hex<32>,
    pub request: Commitment,
    pub reply: Commitment,
    pub usage: Totals,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    #[serde(rename = "/v1/chat/completions")]
    Chat,
    #[serde(rename = "/v1/completions")]
    Completions,
}

/// Every route that gives receipts. A `Receipt<AnyRoute>` is one of any version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AnyRoute {
    #[serde(rename = "/v1/responses")]
    Responses,
    #[serde(rename = "/v1/messages")]
    Messages,
    #[serde(rename = "/v1/messages/count_tokens")]
    CountTokens,
    #[serde(rename = "/v1/embeddings")]
    Embeddings,
    #[serde(rename = "/v1/rerank")]
    Rerank,
    #[serde(rename = "/tokenize")]
    Tokenize,
    #[serde(rename = "/detokenize")]
    Detokenize,
    #[serde(untagged)]
    V1(Route),
    #[serde(untagged)]
    Adapted(AdaptedRoute),
}

/// One of the other routes, under an adapter's [path](adapter::path).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AdaptedRoute(Hex<32>, &'static AnyRoute);

const ADAPTABLE: &[AnyRoute] = &[
    AnyRoute::V1(Route::Chat),
    AnyRoute::V1(Route::Completions),
    AnyRoute::Responses,
    AnyRoute::Messages,
    AnyRoute::CountTokens,
    AnyRoute::Tokenize,
    AnyRoute::Detokenize,
];

impl From<AdaptedRoute> for String {
    fn from(AdaptedRoute(digest, route): AdaptedRoute) -> Self {
        adapter::path(&digest, serde_json::json!(route).as_str().unwrap_or_default())
    }
}

impl TryFrom<String> for AdaptedRoute {
    type Error = &'static str;

    fn try_from(path: String) -> Result<Self, Self::Error> {
        let (digest, _) = adapter::split_path(&path).ok_or("no such route")?;
        let mut known = ADAPTABLE.iter().map(|route| Self(digest, route));
        known.find(|&route| String::from(route) == path).ok_or("no such route")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Salts {
    pub request: Hex<32>,
    pub reply: Hex<32>,
}

/// Names a text without showing it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Commitment {
    pub hash: Hex<32>,
    /// Shows a changed salt even to someone who lacks the text.
    pub salt_hash: Hex<32>,
}

/// Makes a [`Commitment`] to a text that comes in pieces.
pub struct Committer {
    salt: Hex<32>,
    hash: digest::Context,
}

/// The cell's TLS key. TLS 1.3 signs only bytes that start with 64 spaces, and a frame starts
/// with a zero, so neither kind of signature can pass for the other.
pub struct ReceiptKey {
    pair: EcdsaKeyPair,
    certificates: [String; 2],
}

impl Salts {
    pub fn generate() -> Self {
        Self { request: Hex(random()), reply: Hex(random()) }
    }

    /// The whitespace around a body is padding, and does not count.
    pub fn commit_to_request(&self, body: &[u8]) -> Commitment {
        let mut committer = Committer::new("anchorite receipt request v1", self.request);
        committer.hash.update(body.trim_ascii());
        committer.finish()
    }

    pub fn reply_committer(&self) -> Committer {
        Committer::new("anchorite receipt reply v1", self.reply)
    }

    pub fn belong_to(&self, statement: &Statement) -> bool {
        self.are_those_of(statement.request, statement.reply)
    }

    pub fn are_those_of(&self, request: Commitment, reply: Commitment) -> bool {
        salt_hash(&self.request) == request.salt_hash && salt_hash(&self.reply) == reply.salt_hash
    }
}

fn salt_hash(salt: &Hex<32>) -> Hex<32> {
    sha256(&framed("anchorite receipt salt v1", &[&salt.0]))
}

impl Committer {
    fn new(label: &str, salt: Hex<32>) -> Self {
        let mut hash = digest::Context::new(&digest::SHA256);
        hash.update(&framed(label, &[&salt.0]));
        Self { salt, hash }
    }

    /// Adds a whole reply, or one chunk of a stream.
    pub fn add_line(&mut self, json: &[u8]) {
        self.hash.update(json);
        self.hash.update(b"\n");
    }

    pub fn finish(self) -> Commitment {
        let hash = self.hash.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes");
        Commitment { hash: Hex(hash), salt_hash: salt_hash(&self.salt) }
    }
}

impl Route {
    /// The `id` of the reply to the request that a statement numbers `id`.
    pub fn reply_id(self, id: Hex<16>) -> String {
        match self {
            Self::Chat => format!("chatcmpl-{id}"),
            Self::Completions => format!("cmpl-{id}"),
        }
    }
}

impl From<Route> for AnyRoute {
    fn from(route: Route) -> Self {
        Self::V1(route)
    }
}

impl AnyRoute {
    /// The version that a receipt for this route must have.
    pub fn version(self) -> u32 {
        match self {
            Self::V1(_) => RECEIPT_VERSION,
            Self::Adapted(_) => NEWEST_RECEIPT_VERSION,
            _ => 2,
        }
    }

    /// This route under the adapter with this digest, if it can take one.
    pub fn with_adapter(self, digest: Hex<32>) -> Option<Self> {
        ADAPTABLE.iter().find(|&&it| it == self).map(|it| Self::Adapted(AdaptedRoute(digest, it)))
    }

    /// The digest of the adapter that answered.
    pub fn adapter(self) -> Option<Hex<32>> {
        if let Self::Adapted(AdaptedRoute(digest, _)) = self { Some(digest) } else { None }
    }

    /// As [`Route::reply_id`].
    pub fn reply_id(self, id: Hex<16>) -> String {
        match self {
            Self::V1(route) => route.reply_id(id),
            Self::Adapted(AdaptedRoute(_, route)) => route.reply_id(id),
            Self::Responses => format!("resp_{id}"),
            Self::Messages => format!("msg_{id}"),
            Self::Embeddings => format!("embd-{id}"),
            Self::Rerank => format!("rerank-{id}"),
            Self::CountTokens | Self::Tokenize | Self::Detokenize => format!("tokens-{id}"),
        }
    }
}

impl<R: Copy + Serialize + Into<AnyRoute>> Statement<R> {
    /// The `id` that the reply carries.
    pub fn reply_id(&self) -> String {
        self.route.into().reply_id(self.id)
    }

    fn with_route<S>(self, route: S) -> Statement<S> {
        let Self { id, time, tenant, boot_ca, model_digest, request, reply, usage, .. } = self;
        Statement { id, route, time, tenant, boot_ca, model_digest, request, reply, usage }
    }

    fn message(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("a statement is plain data");
        framed("anchorite receipt v1", &[&json])
    }
}

impl ReceiptKey {
    /// `None` unless the key is a P-256 one.
    pub fn new(pkcs8: &[u8], certificates: [&[u8]; 2]) -> Option<Self> {
        let algorithm = &ECDSA_P256_SHA256_FIXED_SIGNING;
        let pair = EcdsaKeyPair::from_pkcs8(algorithm, pkcs8).ok()?;
        Some(Self { pair, certificates: certificates.map(|der| BASE64.encode(der)) })
    }

    pub fn sign(&self, statement: Statement, salts: Salts) -> Receipt {
        self.sign_any(statement, salts)
    }

    /// As [`Self::sign`], for any route.
    pub fn sign_any<R>(&self, statement: Statement<R>, salts: Salts) -> Receipt<R>
    where
        R: Copy + Serialize + Into<AnyRoute>,
    {
        let (signature, certificates) = self.signature_and_certificates(&statement.message());
        let version = statement.route.into().version();
        Receipt { version, statement, signature, certificates, salts: Some(salts) }
    }

    pub(crate) fn signature_and_certificates(&self, message: &[u8]) -> (Hex<64>, [String; 2]) {
        let signature = self.pair.sign(&SystemRandom::new(), message);
        let signature = signature.expect("the system has a random number generator");
        let signature = signature.as_ref().try_into().expect("a P-256 signature has 64 bytes");
        (Hex(signature), self.certificates.clone())
    }
}

pub(crate) fn is_signed(point: &[u8; 65], message: &[u8], signature: &Hex<64>) -> bool {
    UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, &signature.0).is_ok()
}

impl Receipt<AnyRoute> {
    /// `None` for a route that version 1 cannot name.
    pub fn to_v1(&self) -> Option<Receipt> {
        let AnyRoute::V1(route) = self.statement.route else { return None };
        Some(self.with_route(route))
    }
}

impl<R: Copy + Serialize + Into<AnyRoute>> Receipt<R> {
    /// The same receipt, in the type that holds any.
    pub fn to_any(&self) -> Receipt<AnyRoute> {
        self.with_route(self.statement.route.into())
    }

    fn with_route<S>(&self, route: S) -> Receipt<S> {
        let Self { version, statement, signature, certificates, salts } = self.clone();
        Receipt { version, statement: statement.with_route(route), signature, certificates, salts }
    }

    /// Whether this uncompressed P-256 point signed the statement.
    pub fn is_signed_by(&self, point: &[u8; 65]) -> bool {
        is_signed(point, &self.statement.message(), &self.signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commitment_ignores_padding_and_hides_its_text_behind_the_salt() {
        let salts = Salts::generate();
        let commitment = salts.commit_to_request(b"{}");
        assert_eq!(salts.commit_to_request(b"{}   \n"), commitment);
        assert_ne!(salts.commit_to_request(b"{ }").hash, commitment.hash);
        assert_ne!(Salts::generate().commit_to_request(b"{}").hash, commitment.hash);
    }

    #[test]
    fn a_request_cannot_pass_for_a_reply() {
        let salts = Salts { request: Hex([1; 32]), reply: Hex([1; 32]) };
        assert_ne!(salts.commit_to_request(b"").hash, salts.reply_committer().finish().hash);
    }
}
