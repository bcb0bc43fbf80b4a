//! PEM, certificates, CRLs and OCSP replies.
#![no_main]

use anchorite_verify::pki::{Chain, Crl, ocsp::Reply, to_pem};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(chain) = Chain::parse(bytes) {
        let again = Chain::parse(to_pem(bytes).as_bytes()).unwrap();
        assert_eq!(again.root().der(), chain.root().der());
        let _ = chain.leaf().validity.to_string();
    }
    let _ = Crl::parse(bytes).map(|crl| crl.validity.to_string());
    let _ = Reply::parse(bytes);
});
