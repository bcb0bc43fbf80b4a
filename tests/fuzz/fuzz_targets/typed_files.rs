//! Config and key files, and the values in them.
#![no_main]

use anchorite_text::{Hex, Size, Span};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = anchorite_protocol::TenantKeys::from_file(bytes);
    let config = [b"platform = 'simulated'\nmodel = 'm'\n", bytes].concat();
    let _ = anchorite_host::config::Config::from_file(&config);
    let text = String::from_utf8_lossy(bytes);
    let _ = (text.parse::<Hex<4>>(), text.parse::<Size>(), text.parse::<Span>());
});
