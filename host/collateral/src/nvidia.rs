//! NVIDIA's RIM service and OCSP responder.

use anchorite_verify::{
    Blob, NvidiaCollateral, NvidiaRequest,
    nvidia::Rim,
    pki::{Certificate, Chain, ocsp},
};
use data_encoding::BASE64;
use serde::Deserialize;

use crate::{
    http::{Request, Service},
    round::{Dated, Round, Unusable},
};

pub(crate) fn fetch(round: &mut Round, wanted: &NvidiaRequest) -> Option<NvidiaCollateral> {
    let device = Chain::parse(&wanted.chain);
    let device = device.map_err(|it| round.report("the GPU's chain", Unusable::from(it).0)).ok()?;
    let (driver_rim, driver_chain) = rim(round, &wanted.driver_rim_id).unzip();
    let (vbios_rim, vbios_chain) = rim(round, &wanted.vbios_rim_id).unzip();

    // The responder does not know the device's leaf, and the two manifests share their CAs.
    let signers = driver_chain.iter().chain(&vbios_chain).flat_map(Chain::links);
    let mut links: Vec<_> = device.links().skip(1).chain(signers).collect();
    links.sort_by_key(|(certificate, _)| certificate.der());
    links.dedup_by_key(|(certificate, _)| certificate.der());
    let ocsp =
        links.into_iter().filter_map(|(certificate, issuer)| reply(round, certificate, issuer));
    Some(NvidiaCollateral { driver_rim, vbios_rim, ocsp: ocsp.collect() })
}

fn rim(round: &mut Round, id: &str) -> Option<(Blob, Chain)> {
    // The id comes from the guest, and becomes part of a URL.
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !id.starts_with("NV_GPU_") || id.len() > 128 || !id.bytes().all(plain) {
        round.report("a RIM", "the guest asked for an id that NVIDIA would not use");
        return None;
    }
    let rim = round.get(id, &Request::get(Service::NvidiaRim, format!("/v1/rim/{id}")), |entry| {
        let xml = unwrap_rim(&entry.body);
        let xml =
            xml.ok_or_else(|| Unusable("the reply is not JSON with base64 in `rim`".into()))?;
        let chain = Rim::parse(&xml)?.chain;
        Ok(Dated { expires: chain.expires(), value: (xml.into(), chain) })
    });
    rim.map(|rim| rim.value)
}

/// The XML in a reply of the RIM service.
pub fn unwrap_rim(reply: &[u8]) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Envelope {
        rim: String,
    }
    let Envelope { rim } = serde_json::from_slice(reply).ok()?;
    BASE64.decode(rim.trim().as_bytes()).ok()
}

fn reply(round: &mut Round, certificate: &Certificate, issuer: &Certificate) -> Option<Blob> {
    let ocsp = Some(ocsp::request(certificate, issuer));
    let request = Request { service: Service::NvidiaOcsp, path: String::new(), ocsp };
    let name = format!("the OCSP reply for {:?}", certificate.name());
    round.get_current(&name, &request, |entry| {
        let reply = ocsp::Reply::parse(&entry.body)?;
        let answer = reply.answer(certificate, issuer);
        let answer = answer.ok_or_else(|| Unusable("it is about another certificate".into()))?;
        Ok(Dated { expires: answer.validity.until, value: entry.body.clone() })
    })
}
