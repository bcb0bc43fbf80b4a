//! Intel's Provisioning Certification Service.

use anchorite_verify::{
    IntelCollateral, IntelRequest, PckIssuer, SignedJson,
    pki::Chain,
    tdx::{Heading, split_reply},
};

use crate::{
    cache::Entry,
    http::{Request, Service},
    round::{Dated, Round, Unusable, read_crl},
};

pub(crate) fn fetch(round: &mut Round, wanted: &IntelRequest) -> Option<IntelCollateral> {
    let ca = if wanted.pck_issuer == PckIssuer::Platform { "platform" } else { "processor" };
    let pck_crl = format!("/sgx/certification/v4/pckcrl?ca={ca}&encoding=der");
    let tcb_info = format!("/tdx/certification/v4/tcb?fmspc={}", wanted.fmspc);
    let qe_identity = "/tdx/certification/v4/qe/identity";

    let root_crl =
        round.get("Intel's root CRL", &Request::get(Service::IntelRootCrl, ""), read_crl);
    let pck_crl = round.get("Intel's PCK CRL", &Request::get(Service::Intel, pck_crl), |entry| {
        let Dated { value, expires } = read_crl(entry)?;
        let expires = expires.min(Chain::parse(&entry.issuer_chain)?.expires());
        Ok(Dated { value: (value, entry.issuer_chain.clone()), expires })
    });
    let mut signed = |name, path: &str, key| {
        round.get(name, &Request::get(Service::Intel, path), |entry| read_signed(entry, key))
    };
    let tcb_info = signed("Intel's TCB info", &tcb_info, "tcbInfo");
    let qe_identity = signed("Intel's QE identity", qe_identity, "enclaveIdentity");
    let (pck_crl, pck_crl_chain) = pck_crl?.value;
    Some(IntelCollateral {
        root_crl: root_crl?.value,
        pck_crl,
        pck_crl_chain,
        tcb_info: tcb_info?.value,
        qe_identity: qe_identity?.value,
    })
}

fn read_signed(entry: &Entry, key: &str) -> Result<Dated<SignedJson>, Unusable> {
    let (text, signature) = split_reply(&entry.body, key)
        .ok_or_else(|| Unusable(format!("the reply is not JSON with `{key}` and `signature`")))?;
    let expires =
        Heading::parse(text)?.validity().until.min(Chain::parse(&entry.issuer_chain)?.expires());
    let chain = entry.issuer_chain.clone();
    Ok(Dated {
        value: SignedJson { text: text.into(), signature: signature.into(), chain },
        expires,
    })
}
