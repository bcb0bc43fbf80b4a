//! Keeps the usage log: what the supervisor signed for billing.

mod file;
mod ledger;

pub use ledger::Ledger;
