//! What a cell signs as a reply begins: who asked, and the reply's number. It stands even if the
//! reply is cut short. `docs/receipts.md` gives the format.

use anchorite_text::Hex;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use crate::{
    TenantId, framed,
    receipt::{AnyRoute, Commitment, ReceiptKey, Statement, is_signed},
};

pub const START_VERSION: u32 = 1;
/// With a receipt, this request header asks for a [`Start`]. Its value is 16 bytes in hexadecimal,
/// and the replies to requests with the same one are numbered together.
pub const SERIES_HEADER: &str = "anchorite-receipt-series";
/// The response header that holds a [`Start`], as JSON in base64.
pub const START_HEADER: &str = "anchorite-receipt-start";
/// Room for any, so that its size says nothing of the user's name.
const PADDED_BYTES: usize = 4608;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    pub version: u32,
    pub statement: StartStatement,
    pub signature: Hex<64>,
    /// As in a receipt.
    pub certificates: [String; 2],
    /// The request's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salt: Option<Hex<32>>,
}

/// The fields that a receipt's statement has too mean the same there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartStatement {
    pub id: Hex<16>,
    pub route: AnyRoute,
    pub time: u64,
    pub tenant: TenantId,
    pub boot_ca: Hex<32>,
    pub model_digest: Hex<32>,
    pub request: Commitment,
    pub user: String,
    /// Drawn by the cell, so that no two runs of numbers share one.
    pub series: Hex<16>,
    /// From 1.
    pub number: u64,
}

impl StartStatement {
    /// Whether the receipt ends the reply that this began.
    pub fn belongs_to(&self, receipt: &Statement<AnyRoute>) -> bool {
        (self.id, self.tenant, self.boot_ca, self.request)
            == (receipt.id, receipt.tenant, receipt.boot_ca, receipt.request)
    }

    fn message(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("a statement is plain data");
        framed("anchorite receipt start v1", &[&json])
    }
}

impl Start {
    pub fn sign(key: &ReceiptKey, statement: StartStatement, salt: Hex<32>) -> Self {
        let (signature, certificates) = key.signature_and_certificates(&statement.message());
        Self { version: START_VERSION, statement, signature, certificates, salt: Some(salt) }
    }

    /// Whether this uncompressed P-256 point signed the statement.
    pub fn is_signed_by(&self, point: &[u8; 65]) -> bool {
        is_signed(point, &self.statement.message(), &self.signature)
    }

    pub fn to_header(&self) -> String {
        let mut json = serde_json::to_vec(self).expect("a statement is plain data");
        json.resize(json.len().next_multiple_of(PADDED_BYTES), b' ');
        BASE64.encode(&json)
    }

    pub fn from_header(value: &[u8]) -> Option<Self> {
        serde_json::from_slice(&BASE64.decode(value).ok()?).ok()
    }
}
