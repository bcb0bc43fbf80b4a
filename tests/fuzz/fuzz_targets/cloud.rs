//! What a rented VM reads from its network, and Google's endorsement.
#![no_main]

use anchorite_init::cloud::dhcp::{Exchange, OFFER};
use anchorite_uplink::protocol::{Down, Purpose, Up};
use anchorite_wire::frame::decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = anchorite_verify::google::Endorsement::parse(bytes);
    let _ = (decode::<Purpose>(bytes), decode::<Down>(bytes), decode::<Up>(bytes));
    let exchange = Exchange { id: [0; 4], mac: [0; 6] };
    exchange.reply(OFFER, bytes);
    // With good headers before them, the bytes are read as options.
    let mut packet = vec![0; 264];
    (packet[0], packet[9], packet[23], packet[28], packet[44]) = (0x45, 17, 68, 2, 10);
    exchange.reply(OFFER, &[&packet[..], &[99, 130, 83, 99], bytes].concat());
});
