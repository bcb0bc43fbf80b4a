//! Follows one request and its reply, for a client that has asked for a receipt.

use std::{cell::RefCell, collections::VecDeque};

use anchorite_api::Context;
use anchorite_protocol::{
    Hex, random,
    receipt::{AnyRoute, Commitment, Committer, RECEIPT_HEADER, Salts, Statement},
    receipt_start::{SERIES_HEADER, START_HEADER, Start, StartStatement},
    usage::Totals,
};
use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use crate::{CellState, failure::Failure};

/// Past this the series that has been unused longest ends, and its client's next reply starts another.
const MAX_SERIES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Wanted {
    /// The client's name for the series in which the reply is to be numbered.
    series: Option<Hex<16>>,
}

pub fn wanted(headers: &HeaderMap) -> Result<Option<Wanted>, Failure> {
    fn read<T: std::str::FromStr>(
        headers: &HeaderMap,
        name: &str,
        shape: &str,
    ) -> Result<Option<T>, Failure> {
        let invalid = || Failure::new(400, "invalid_header", format!("`{name}` must be {shape}"));
        let parsed = headers.get(name).map(|value| value.to_str().ok()?.parse().ok());
        parsed.map(|parsed| parsed.ok_or_else(invalid)).transpose()
    }
    let series = read(headers, SERIES_HEADER, "32 hexadecimal digits")?;
    Ok((read(headers, RECEIPT_HEADER, "true or false")? == Some(true)).then_some(Wanted { series }))
}

/// For each client's name, the cell's own and the last number. The least recently used comes first.
#[derive(Default)]
pub struct Series(RefCell<VecDeque<(Hex<16>, Hex<16>, u64)>>);

impl Series {
    fn next(&self, name: Hex<16>) -> (Hex<16>, u64) {
        let mut all = self.0.borrow_mut();
        let known = all.iter().rposition(|series| series.0 == name).and_then(|at| all.remove(at));
        let (_, id, last) = known.unwrap_or_else(|| (name, Hex(random()), 0));
        if all.len() >= MAX_SERIES {
            all.pop_front();
        }
        all.push_back((name, id, last + 1));
        (id, last + 1)
    }
}

pub struct ReceiptBuilder {
    wanted: Wanted,
    route: AnyRoute,
    context: Context,
    salts: Salts,
    request: Commitment,
    reply: Committer,
}

impl ReceiptBuilder {
    pub fn new(wanted: Wanted, route: AnyRoute, context: Context, body: &[u8]) -> Self {
        let salts = Salts::generate();
        let (request, reply) = (salts.commit_to_request(body), salts.reply_committer());
        Self { wanted, route, context, salts, request, reply }
    }

    /// The header with the reply's signed start, if it is wanted. Each call uses up a number, so the
    /// response must follow at once.
    pub fn start(
        &self,
        cell: &CellState,
        model: usize,
        user: &str,
    ) -> Option<(HeaderName, HeaderValue)> {
        let (series, number) = cell.series.next(self.wanted.series?);
        let statement = StartStatement {
            id: Hex(self.context.id),
            route: self.route,
            time: self.context.created,
            tenant: cell.tenant,
            boot_ca: cell.boot_ca,
            model_digest: cell.models.served[model].digest,
            request: self.request,
            user: user.into(),
            series,
            number,
        };
        let start = Start::sign(&cell.receipt_key, statement, self.salts.request);
        let mut value = HeaderValue::try_from(start.to_header()).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::from_static(START_HEADER), value))
    }

    /// Adds a whole reply, or the data of one event.
    pub fn add(&mut self, json: &[u8]) {
        self.reply.add_line(json);
    }

    /// The receipt, as JSON.
    pub fn sign(self, cell: &CellState, model: usize, usage: Totals) -> String {
        let statement = Statement {
            id: Hex(self.context.id),
            route: self.route,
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
