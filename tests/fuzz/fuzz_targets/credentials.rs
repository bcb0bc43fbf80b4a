//! Credentials, access lists and the tokens of both, also where the right key has signed the bytes.
#![no_main]

use anchorite_client::receipt::{Start, StartRecord};
use anchorite_protocol::{
    AccessExchange, AccessList, Bearer, Credential, Hex, KeyFile, Pass, PublicKey, RootSigned, TenantKeys,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (text, stranger) = (String::from_utf8_lossy(bytes), PublicKey(Hex([9; 32])));
    assert!(Bearer::open(&text, &stranger).is_err());
    assert!(RootSigned::<Credential>::open(&text, &stranger).is_none());
    assert!(RootSigned::<Pass>::open(&text, &stranger).is_none());
    assert!(anchorite_tenant::keys::saved_list::parse(bytes, &stranger).is_err());
    let _ = (Start::from_header(bytes), StartRecord::from_json(bytes));
    let _ = serde_json::from_slice::<AccessExchange>(bytes);
    if let Ok(file) = KeyFile::parse(bytes) {
        assert_eq!(KeyFile::parse(file.expose().as_bytes()).unwrap().expose(), file.expose());
    }
    if let Ok(mut list) = serde_json::from_slice::<AccessList>(bytes) {
        list.merge(&list.clone());
        let _ = TenantKeys::generate().root().unwrap().sign_list(list, 0);
    }
});
