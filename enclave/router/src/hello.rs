//! Finds the tenant in the first bytes of a TLS connection.

use anchorite_protocol::TenantId;
use rustls::server::Acceptor;

/// Several times a ClientHello with post-quantum key shares.
pub const MAX_HELLO_BYTES: usize = 16 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Hello {
    Incomplete,
    For(TenantId),
    /// Not TLS, too long, or not naming a tenant.
    Unroutable,
}

pub fn read_hello(bytes: &[u8]) -> Hello {
    let (mut acceptor, mut unread) = (Acceptor::default(), bytes);
    while !unread.is_empty() {
        let accepted = acceptor.read_tls(&mut unread).ok().and_then(|_| acceptor.accept().ok());
        match accepted {
            None => return Hello::Unroutable,
            Some(None) => {}
            Some(Some(accepted)) => {
                let hello = accepted.client_hello();
                let label = hello.server_name().and_then(|name| name.split('.').next());
                return label.and_then(|id| id.parse().ok()).map_or(Hello::Unroutable, Hello::For);
            }
        }
    }
    if bytes.len() < MAX_HELLO_BYTES { Hello::Incomplete } else { Hello::Unroutable }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &str, record_bytes: Option<usize>) -> Vec<u8> {
        let roots = RootCertStore::empty();
        let mut config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
        config.max_fragment_size = record_bytes;
        let name = name.to_owned().try_into().unwrap();
        let (mut client, mut bytes) = (ClientConnection::new(config.into(), name).unwrap(), vec![]);
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn a_hello_is_incomplete_until_its_last_byte_however_it_is_cut_into_records() {
        let id = "b".repeat(32);
        for record_bytes in [None, Some(64)] {
            let bytes = hello(&format!("{}.example.com", id.to_uppercase()), record_bytes);
            assert!((0..bytes.len()).all(|end| read_hello(&bytes[..end]) == Hello::Incomplete));
            assert_eq!(read_hello(&bytes), Hello::For(id.parse().unwrap()));
        }
    }

    #[test]
    fn other_names_other_protocols_and_endless_hellos_are_unroutable() {
        assert_eq!(read_hello(&hello("example.com", None)), Hello::Unroutable);
        assert_eq!(read_hello(&hello("127.0.0.1", None)), Hello::Unroutable);
        assert_eq!(read_hello(b"GET / HTTP/1.1\r\n\r\n"), Hello::Unroutable);
        let mut endless = vec![22, 3, 1, 0x40, 0, 1, 0, 0xf0, 0];
        endless.resize(MAX_HELLO_BYTES, 0);
        assert_eq!(read_hello(&endless), Hello::Unroutable);
    }

    #[test]
    fn damage_outside_the_name_never_changes_the_tenant() {
        let id = "b".repeat(32);
        let good = hello(&format!("{id}.localhost"), None);
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let mut bytes = good.clone();
            bytes[rng.usize(..good.len())] = rng.u8(..);
            if let Hello::For(tenant) = read_hello(&bytes) {
                let intact = bytes.windows(32).any(|window| window == id.as_bytes());
                assert!(!intact || tenant.to_string() == id);
            }
        }
    }
}
