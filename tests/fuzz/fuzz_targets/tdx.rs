//! A TDX quote with its PCK certificate, and an event log.
#![no_main]

use anchorite_verify::tdx::{EventLog, Quote};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(quote) = Quote::parse(bytes) {
        let _ = quote.wanted();
        assert!(Quote::parse(&[bytes, &[1]].concat()).is_err());
    }
    if let Ok(log) = EventLog::replay(bytes) {
        assert_eq!(EventLog::replay(log.records).unwrap().records, log.records);
    }
});
