//! What a stranger can send to the router and a cell, and a server to our client.
#![no_main]

use anchorite_client::{Endpoint, EventSplitter};
use anchorite_protocol::{Grant, Hex, Proof, PublicKey, TenantId};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    anchorite_router::read_hello(bytes);
    let mut events = EventSplitter::default();
    let _ = events.push(bytes);
    while events.next_data().is_some() {}

    let text = String::from_utf8_lossy(bytes);
    assert!(Grant::open(&text, &PublicKey(Hex([9; 32]))).is_err());
    let _ = (text.parse::<Proof>(), text.parse::<TenantId>());
    if let Ok(endpoint) = text.parse::<Endpoint>() {
        assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
    }
});
