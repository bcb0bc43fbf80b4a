//! DHCP's messages (RFC 2131). A reply is hostile, and all that it can choose is where packets go.

use std::net::Ipv4Addr;

pub const CLIENT_PORT: u16 = 68;
pub const SERVER_PORT: u16 = 67;

pub const DISCOVER: u8 = 1;
pub const OFFER: u8 = 2;
pub const REQUEST: u8 = 3;
pub const ACK: u8 = 5;

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const FIXED_BYTES: usize = 236;

// Options.
const PAD: u8 = 0;
const NETMASK: u8 = 1;
const ROUTER: u8 = 3;
const MTU: u8 = 26;
const WANTED_ADDRESS: u8 = 50;
const LEASE_SECONDS: u8 = 51;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const WANTED_OPTIONS: u8 = 55;
const END: u8 = 255;

#[derive(Clone, Copy)]
pub struct Exchange {
    pub id: [u8; 4],
    pub mac: [u8; 6],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Lease {
    pub server: Ipv4Addr,
    pub address: Ipv4Addr,
    pub netmask: Ipv4Addr,
    pub router: Option<Ipv4Addr>,
    pub mtu: Option<u16>,
    pub seconds: u32,
}

impl Exchange {
    /// A request either takes an `offer`, or renews the address that is `held`.
    pub fn message(&self, kind: u8, offer: Option<Lease>, held: Ipv4Addr) -> Vec<u8> {
        let mut message =
            [&[1, 1, 6, 0], &self.id[..], &[0; 4], &held.octets(), &[0; 12], &self.mac].concat();
        message.resize(FIXED_BYTES, 0);
        message.extend(COOKIE);
        message.extend([KIND, 1, kind, WANTED_OPTIONS, 3, NETMASK, ROUTER, MTU]);
        if let Some(Lease { address, server, .. }) = offer {
            message.extend(
                [[WANTED_ADDRESS, 4].as_slice(), &address.octets(), &[SERVER, 4], &server.octets()]
                    .concat(),
            );
        }
        message.push(END);
        // Some relays drop a shorter one.
        message.resize(300, PAD);
        message
    }

    /// Reads an IP packet. `None` unless it is a usable reply of this kind, in this exchange.
    pub fn reply(&self, kind: u8, packet: &[u8]) -> Option<Lease> {
        let udp = packet.get(4 * usize::from(packet.first()? & 15)..)?;
        let (fixed, options) = udp.get(8..)?.split_first_chunk::<FIXED_BYTES>()?;
        let is_udp =
            packet[0] >> 4 == 4 && packet[9] == 17 && udp[2..4] == CLIENT_PORT.to_be_bytes();
        let is_ours = fixed[0] == 2 && fixed[4..8] == self.id && fixed[28..34] == self.mac;
        let options = read_options(options.strip_prefix(&COOKIE).filter(|_| is_udp && is_ours)?)?;
        let address = |bytes: &[u8]| bytes.first_chunk().copied().map(Ipv4Addr::from_octets);
        let option = |code: u8| options[usize::from(code)];
        let lease = Lease {
            server: address(option(SERVER))?,
            address: address(&fixed[16..])?,
            netmask: address(option(NETMASK))?,
            router: address(option(ROUTER)),
            mtu: option(MTU).try_into().ok().map(u16::from_be_bytes),
            seconds: u32::from_be_bytes(option(LEASE_SECONDS).try_into().ok()?),
        };
        (option(KIND) == [kind] && lease.is_usable()).then_some(lease)
    }
}

/// Each option's value by its code, and empty if it is absent.
fn read_options(mut rest: &[u8]) -> Option<[&[u8]; 256]> {
    let mut options = [&rest[..0]; 256];
    loop {
        rest = match rest {
            [END, ..] => return Some(options),
            [PAD, rest @ ..] => rest,
            [code, length, rest @ ..] => {
                let (value, rest) = rest.split_at_checked((*length).into())?;
                options[usize::from(*code)] = value;
                rest
            }
            _ => return None,
        };
    }
}

impl Lease {
    fn is_usable(&self) -> bool {
        let is_a_host = |address: Ipv4Addr| matches!(address.octets()[0], 1..=126 | 128..=223);
        let mask = self.netmask.to_bits();
        is_a_host(self.address)
            && self.router.is_none_or(|router| is_a_host(router) && router != self.address)
            && mask.leading_ones() >= 8
            && mask.leading_ones() + mask.trailing_zeros() == 32
            && self.mtu.is_none_or(|mtu| mtu >= 576)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXCHANGE: Exchange = Exchange { id: [1, 2, 3, 4], mac: [0x42, 1, 10, 128, 0, 2] };

    /// As Google's: an address alone in its network, and a small MTU.
    fn offer() -> Vec<u8> {
        let mut message = EXCHANGE.message(OFFER, None, Ipv4Addr::UNSPECIFIED);
        message.truncate(FIXED_BYTES + 7);
        message[0] = 2;
        message[16..20].copy_from_slice(&[10, 128, 0, 2]);
        message.extend([
            SERVER, 4, 10, 0, 0, 9, PAD, NETMASK, 4, 255, 255, 255, 255, ROUTER, 4, 10, 128, 0, 1,
        ]);
        message.extend([MTU, 2, 5, 180, LEASE_SECONDS, 4, 0, 0, 14, 16, 15, 1, b'x', END]);
        [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17][..], &[0; 10], &[0, 67, 0, 68, 0, 0, 0, 0], &message]
            .concat()
    }

    #[test]
    fn an_offer_is_read_only_whole_and_in_its_own_exchange() {
        let [server, address, router] =
            [[10, 0, 0, 9], [10, 128, 0, 2], [10, 128, 0, 1]].map(Ipv4Addr::from);
        let (netmask, router, mtu) = (Ipv4Addr::BROADCAST, Some(router), Some(1460));
        let lease = Lease { server, address, netmask, router, mtu, seconds: 3600 };
        assert_eq!(EXCHANGE.reply(OFFER, &offer()), Some(lease));
        assert_eq!(EXCHANGE.reply(ACK, &offer()), None);
        assert_eq!(Exchange { id: [0; 4], ..EXCHANGE }.reply(OFFER, &offer()), None);
        assert!((0..offer().len()).all(|end| EXCHANGE.reply(OFFER, &offer()[..end]).is_none()));
    }

    #[test]
    fn no_damage_panics_or_gives_an_address_that_no_host_can_have() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..20_000 {
            let mut packet = offer();
            for _ in 0..rng.usize(1..5) {
                let at = rng.usize(..packet.len());
                packet[at] =
                    if rng.bool() { rng.u8(..) } else { [0, 127, 224, 255][rng.usize(..4)] };
            }
            if let Some(Lease { address, .. }) = EXCHANGE.reply(OFFER, &packet) {
                assert!(
                    !(address.is_loopback() || address.is_multicast() || address.octets()[0] == 0)
                );
            }
        }
    }
}
