//! Follows one request and its reply, for a client that has asked for a receipt.

use anchorite_api::{Context, Route};
use anchorite_protocol::{
    Hex,
    receipt::{Commitment, Committer, RECEIPT_HEADER, Salts, Statement},
    usage::Totals,
};
use hyper::HeaderMap;

use crate::{CellState, failure::Failure};

pub fn is_wanted(headers: &HeaderMap) -> Result<bool, Failure> {
    let Some(value) = headers.get(RECEIPT_HEADER) else { return Ok(false) };
    value.to_str().ok().and_then(|text| text.parse().ok()).ok_or_else(|| {
        Failure::new(400, "invalid_header", format!("`{RECEIPT_HEADER}` must be true or false"))
    })
}

pub struct ReceiptBuilder {
    route: Route,
    context: Context,
    salts: Salts,
    request: Commitment,
    reply: Committer,
}

impl ReceiptBuilder {
    pub fn new(route: Route, context: Context, body: &[u8]) -> Self {
        let salts = Salts::generate();
        let (request, reply) = (salts.commit_to_request(body), salts.reply_committer());
        Self { route, context, salts, request, reply }
    }

    /// Adds a whole reply, or the data of one event.
    pub fn add(&mut self, json: &[u8]) {
        self.reply.add_line(json);
    }

    /// The receipt, as JSON.
    pub fn sign(self, cell: &CellState, model: usize, usage: Totals) -> String {
        let statement = Statement {
            id: Hex(self.context.id),
            route: self.route.in_receipts(),
            time: self.context.created,
            tenant: cell.tenant,
            boot_ca: cell.boot_ca,
            model_digest: cell.models.served[model].digest,
            request: self.request,
            reply: self.reply.finish(),
            usage,
        };
        let receipt = cell.receipt_key.sign_any(statement, self.salts);
        serde_json::to_string(&receipt).expect("a receipt is plain data")
    }
}
