//! The formats of Intel TDX.

mod event_log;
mod quote;

pub use event_log::EventLog;
pub use quote::{Pck, QE_VENDOR, Quote, SGX_EXTENSION, TdxMeasurement};
