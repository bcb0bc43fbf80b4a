//! One message on a stream: two lengths, a postcard head, and a raw payload.
//!
//! The payload stays outside the head so that a KV block is never copied to encode it.

use std::io::{self, IoSlice, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

/// The two little-endian `u32` lengths that start every frame.
pub const PREFIX_BYTES: usize = 8;

/// A type that crosses a process boundary, and the most that its reader will accept.
pub trait Message: Serialize + DeserializeOwned {
    const MAX_HEAD: usize;
    const MAX_PAYLOAD: usize = 0;
    const MAX_DESCRIPTORS: usize = 0;
}

/// Implements [`Message`] for each type: the most bytes of head and of payload, and the most descriptors.
macro_rules! bounds {
    ($($message:ty: $head:expr, $payload:expr, $descriptors:expr;)+) => {$(
        impl $crate::frame::Message for $message {
            const MAX_HEAD: usize = $head;
            const MAX_PAYLOAD: usize = $payload;
            const MAX_DESCRIPTORS: usize = $descriptors;
        }
    )+};
}
pub(crate) use bounds;

/// The prefix and head of a frame. The payload follows them.
pub fn encode<M: Message>(message: &M, payload_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(message, vec![0; PREFIX_BYTES]).map_err(|_| malformed())?;
    let head_bytes = bytes.len() - PREFIX_BYTES;
    if head_bytes > M::MAX_HEAD || payload_bytes > M::MAX_PAYLOAD {
        return Err(oversized());
    }
    bytes[..4].copy_from_slice(&(head_bytes as u32).to_le_bytes());
    bytes[4..PREFIX_BYTES].copy_from_slice(&(payload_bytes as u32).to_le_bytes());
    Ok(bytes)
}

/// The lengths of head and payload, checked before anything is allocated for them.
pub fn lengths<M: Message>(prefix: [u8; PREFIX_BYTES]) -> io::Result<(usize, usize)> {
    let both = u64::from_le_bytes(prefix);
    let (head, payload) = (both as u32 as usize, (both >> 32) as usize);
    if head > M::MAX_HEAD || payload > M::MAX_PAYLOAD {
        return Err(oversized());
    }
    Ok((head, payload))
}

pub fn decode<M: Message>(head: &[u8]) -> io::Result<M> {
    match postcard::take_from_bytes(head) {
        Ok((message, [])) => Ok(message),
        _ => Err(malformed()),
    }
}

pub fn write<M: Message>(stream: &mut impl Write, message: &M, payload: &[u8]) -> io::Result<()> {
    let head = encode(message, payload.len())?;
    let mut parts = &mut [IoSlice::new(&head), IoSlice::new(payload)][..];
    while !parts.is_empty() {
        match stream.write_vectored(parts) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut parts, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Reads a message and the length of its payload, which the caller must read next.
pub fn read_head<M: Message>(stream: &mut impl Read) -> io::Result<(M, usize)> {
    let mut prefix = [0; PREFIX_BYTES];
    stream.read_exact(&mut prefix)?;
    let (head_bytes, payload_bytes) = lengths::<M>(prefix)?;
    let mut head = vec![0; head_bytes];
    stream.read_exact(&mut head)?;
    Ok((decode(&head)?, payload_bytes))
}

pub fn read<M: Message>(stream: &mut impl Read) -> io::Result<(M, Vec<u8>)> {
    let (message, payload_bytes) = read_head(stream)?;
    let mut payload = vec![0; payload_bytes];
    stream.read_exact(&mut payload)?;
    Ok((message, payload))
}

pub(crate) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed message")
}

fn oversized() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "oversized message")
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Message for (u32, String) {
        const MAX_HEAD: usize = 64;
        const MAX_PAYLOAD: usize = 32;
    }

    #[test]
    fn frames_round_trip_and_damage_never_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let message = (rng.u32(..), "x".repeat(rng.usize(..50)));
            let payload = vec![rng.u8(..); rng.usize(..=32)];
            let mut bytes = Vec::new();
            write(&mut bytes, &message, &payload).unwrap();
            assert_eq!(read(&mut &bytes[..]).unwrap(), (message, payload));
            assert!(read::<(u32, String)>(&mut &bytes[..rng.usize(..bytes.len())]).is_err());
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            let _ = read::<(u32, String)>(&mut &bytes[..]);
        }
    }

    #[test]
    fn both_ends_refuse_an_oversized_frame() {
        assert!(write(&mut Vec::new(), &(0, String::new()), &[0; 33]).is_err());
        let error = read::<(u32, String)>(&mut &[255; PREFIX_BYTES][..]).unwrap_err();
        assert_eq!(error.to_string(), "oversized message");
    }
}
