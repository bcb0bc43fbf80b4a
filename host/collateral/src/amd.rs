//! AMD's Key Distribution Service.

use anchorite_verify::{
    AmdCollateral, AmdRequest, Blob,
    pki::{Certificate, Chain},
    snp::{Generation, Signer, Tcb},
};
use data_encoding::HEXLOWER;

use crate::{
    cache::Entry,
    http::{Request, Service},
    round::{Dated, Round, Unusable, read_crl},
};

pub fn fetch(round: &mut Round, wanted: &AmdRequest) -> Option<AmdCollateral> {
    let (generation, leaf) = leaf(round, wanted)?;
    let request =
        |name| Request::get(Service::Amd, format!("/{}/v1/{generation}/{name}", wanted.signer));
    let chain = round.get(&format!("AMD's {generation} chain"), &request("cert_chain"), read_chain);
    let crl = round.get_current(&format!("AMD's {generation} CRL"), &request("crl"), read_crl);
    Some(AmdCollateral { leaf, chain: chain?.value, crl })
}

/// The certificate in the host's table can be for an earlier TCB, so AMD's comes first.
fn leaf(round: &mut Round, wanted: &AmdRequest) -> Option<(Generation, Blob)> {
    let from_table = wanted.leaf.as_ref().and_then(|leaf| {
        let certificate = Certificate::parse(leaf).ok()?;
        let issued_for = |it: &Generation| certificate.issuer_name().ends_with(&it.to_string());
        Some((Generation::ALL.into_iter().find(issued_for)?, leaf.clone()))
    });
    if wanted.signer == Signer::Vlek {
        if from_table.is_none() {
            round.report(
                "the VLEK",
                "it can come only from the host's certificate table, which lacks it",
            );
        }
        return from_table;
    }
    let cached = || Generation::ALL.into_iter().find(|&it| round.is_cached(&vcek(wanted, it)));
    let known = wanted.generation.or(from_table.as_ref().map(|(it, _)| *it)).or_else(cached);
    let earlier = round.problems.len();
    for generation in known.map_or(Generation::ALL.into(), |only| vec![only]) {
        let wrong_guesses = earlier..round.problems.len();
        let name = format!("the {generation} VCEK");
        if let Some(leaf) = round.get(&name, &vcek(wanted, generation), read_chain) {
            round.problems.drain(wrong_guesses);
            return Some((generation, leaf.value));
        }
    }
    from_table.inspect(|_| round.excuse(earlier))
}

fn vcek(wanted: &AmdRequest, generation: Generation) -> Request {
    let chip = HEXLOWER.encode(&wanted.chip_id.0[..generation.chip_id_bytes()]);
    let Tcb { fmc, bootloader, tee, snp, microcode } = wanted.tcb(generation);
    let fmc =
        if generation == Generation::Turin { format!("fmcSPL={fmc}&") } else { String::new() };
    let versions =
        format!("{fmc}blSPL={bootloader}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={microcode}");
    Request::get(Service::Amd, format!("/vcek/v1/{generation}/{chip}?{versions}"))
}

fn read_chain(entry: &Entry) -> Result<Dated<Blob>, Unusable> {
    Ok(Dated { expires: Chain::parse(&entry.body)?.expires(), value: entry.body.clone() })
}
