//! The certificate authority of one boot. Its key is made here and never leaves.

use anchorite_protocol::{Hex, TenantId, random, sha256};
use anchorite_wire::control::CellCertificate;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};

pub struct BootCa {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
    domain: Option<String>,
}

/// A cell's key as bare bytes, so that the supervisor parses nothing that a cell made.
pub struct CellPoint(pub Hex<65>);

impl CellPoint {
    pub fn fingerprint(&self) -> Hex<32> {
        sha256(&self.subject_public_key_info())
    }
}

impl PublicKeyData for CellPoint {
    fn der_bytes(&self) -> &[u8] {
        &self.0.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// The host sets the guest's clock, so certificates keep rcgen's default dates, which never bind.
/// They end with the boot, when the key does.
fn named(common_name: String, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

impl BootCa {
    pub fn generate(domain: Option<String>) -> Result<Self, rcgen::Error> {
        let mut params = named(format!("Anchorite boot {}", Hex(random::<8>())), Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        let certificate = params.self_signed(&key)?.der().to_vec();
        Ok(Self { issuer: Issuer::new(params, key), certificate, domain })
    }

    pub fn fingerprint(&self) -> Hex<32> {
        sha256(&self.certificate)
    }

    /// Only the key comes from the cell. The names come from the tenant that it was started for.
    pub fn certify(
        &self,
        tenant: TenantId,
        cell_key: &CellPoint,
    ) -> Result<CellCertificate, rcgen::Error> {
        let mut hosts = vec![tenant.server_name()];
        hosts.extend(self.domain.as_ref().map(|domain| format!("{tenant}.{domain}")));
        let mut params = named(tenant.to_string(), hosts)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(cell_key, &self.issuer)?;
        Ok(CellCertificate { leaf: leaf.der().to_vec(), boot_ca: self.certificate.clone() })
    }
}
