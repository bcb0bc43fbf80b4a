//! Writes DER, for OCSP requests and the simulator. Nothing that is verified is re-encoded.

use crate::Time;

pub fn tagged(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let digits = &length[length.iter().take_while(|&&byte| byte == 0).count()..];
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], content].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], digits, content].concat(),
    }
}

pub fn sequence(parts: &[Vec<u8>]) -> Vec<u8> {
    tagged(0x30, &parts.concat())
}

pub fn integer(value: u32) -> Vec<u8> {
    let bytes = u64::from(value).to_be_bytes();
    // One bit more than the value needs keeps it positive.
    let length = (u32::BITS - value.leading_zeros()) as usize / 8 + 1;
    tagged(0x02, &bytes[bytes.len() - length..])
}

pub fn bits(bytes: &[u8]) -> Vec<u8> {
    tagged(0x03, &[&[0], bytes].concat())
}

pub fn octets(bytes: &[u8]) -> Vec<u8> {
    tagged(0x04, bytes)
}

/// Panics unless `dotted` is a valid identifier, so it is for constants only.
pub fn oid(dotted: &str) -> Vec<u8> {
    let arcs: Vec<u32> = dotted.split('.').map(|arc| arc.parse().expect("a number")).collect();
    let mut bytes = Vec::new();
    for arc in [arcs[0] * 40 + arcs[1]].iter().chain(&arcs[2..]) {
        let high = [28, 21, 14, 7].into_iter().map(|shift| arc >> shift).filter(|&rest| rest != 0);
        bytes.extend(high.map(|rest| rest as u8 | 0x80));
        bytes.push(*arc as u8 & 0x7f);
    }
    tagged(0x06, &bytes)
}

/// A GeneralizedTime.
pub fn time(time: Time) -> Vec<u8> {
    tagged(0x18, time.to_string().replace(['-', ':', 'T'], "").as_bytes())
}

/// A distinguished name with only a common name.
pub fn name(common_name: &str) -> Vec<u8> {
    let attribute = sequence(&[oid("2.5.4.3"), tagged(0x0c, common_name.as_bytes())]);
    sequence(&[tagged(0x31, &attribute)])
}
