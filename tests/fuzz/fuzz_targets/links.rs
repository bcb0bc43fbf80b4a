//! What the host, or a hijacked process, can send to another process.
#![no_main]

use anchorite_cell::seal::{Origin, Sealer};
use anchorite_protocol::{Hex, PublicKey};
use anchorite_wire::{blocks, boot, control, engine, frame, host};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = frame::read::<control::FromCell>(&mut &bytes[..]);
    let _ = frame::decode::<control::FromCell>(bytes);
    let _ = frame::decode::<control::Routed>(bytes);
    let _ = frame::decode::<host::ToGuest>(bytes);
    let _ = frame::decode::<boot::Boot>(bytes);
    let _ = frame::decode::<boot::Greeting>(bytes);
    let _ = frame::decode::<blocks::ToVault>(bytes);
    let _ = frame::decode::<engine::FromEngine>(bytes);
    let _ = frame::decode::<engine::ToEngine>(bytes);

    let tenant = PublicKey(Hex([1; 32])).tenant_id();
    let origin = Origin { tenant, model_digest: Hex([2; 32]), kv_layout: "f16" };
    let block = engine::BlockKey { scope: [3; 32], position: 0, parent: [3; 32], digest: [4; 32] };
    assert!(Sealer::new(&[5; 32], &origin).open(&block, bytes.into()).is_none());
});
