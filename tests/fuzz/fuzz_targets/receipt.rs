//! A kept receipt, and a reply that may carry one.
#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use anchorite_client::receipt::{Record, Texts, Transcript};
use anchorite_verify::Policy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let reply = Transcript::of(bytes).ok();
    let _ = reply.as_ref().map(Transcript::receipt);
    if let Ok(record) = Record::from_json(bytes) {
        let texts = Texts { request: Some(bytes), reply: reply.as_ref() };
        let now = UNIX_EPOCH + Duration::from_secs(1_900_000_000);
        let verdict = record.check(texts, &Policy::default(), now);
        assert!(!verdict.accepted() && verdict.to_string().is_ascii());
    }
});
