//! The fetcher against mock services that hand out a simulator's collateral.

mod mock;

use std::{
    fs,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use anchorite_attester::GpuDriver;
use anchorite_collateral::{Fetcher, Refresh, Services, nvidia::unwrap_rim};
use anchorite_simulator::{Authority, CrlPlan, GpuPlan, SimulatedCpu, SnpPlan, TdxPlan};
use anchorite_verify::{
    AmdCollateral, CollateralRequest, CpuEvidence, GpuEvidence, Period, SignedJson, Time,
    nvidia::Rim,
    pki::{Chain, ocsp, to_pem},
    snp::{self, Generation, Signer},
    tdx::{Quote, split_reply},
};
use data_encoding::{BASE64, HEXUPPER};
use mock::{HANG_UP, Mock, Reply};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::TempDir;

const START: u64 = 1_900_000_000;
const HOUR: u64 = 3600;

static VENDOR: LazyLock<Authority> = LazyLock::new(|| Authority::generate(SimulatedCpu::Tdx));

struct Host {
    mock: Mock,
    folder: TempDir,
    fetcher: Fetcher,
    request: CollateralRequest,
}

impl Host {
    fn new() -> Self {
        let (mock, folder) = (Mock::start(), TempDir::new().unwrap());
        let fetcher = Fetcher::new(folder.path(), mock.services()).unwrap();
        Self { mock, folder, fetcher, request: CollateralRequest::default() }
    }

    /// A Genoa machine whose CRL lasts for ten hours.
    fn genoa() -> (Self, AmdCollateral) {
        let mut host = Self::new();
        let amd = host.serve_amd(Generation::Genoa, Signer::Vcek, 10 * HOUR);
        (host, amd)
    }

    fn serve_amd(
        &mut self,
        generation: Generation,
        signer: Signer,
        crl_until: u64,
    ) -> AmdCollateral {
        let validity = Period { from: Time(START as i64), until: Time((START + crl_until) as i64) };
        let crl = Some(CrlPlan { validity, ..CrlPlan::default() });
        let machine = VENDOR.snp(&SnpPlan { crl, ..SnpPlan::new(generation, signer) });
        let CpuEvidence::Snp { report } = machine.report(&[0; 64]) else { panic!() };
        self.request.amd = Some(snp::Report::parse(&report).unwrap().wanted(None));

        let amd =
            AmdCollateral { chain: to_pem(&machine.collateral.chain).into(), ..machine.collateral };
        let (chip, query) = match generation {
            Generation::Milan => (64, "blSPL=4&teeSPL=0&snpSPL=31&ucodeSPL=222"),
            Generation::Genoa => (64, "blSPL=12&teeSPL=0&snpSPL=30&ucodeSPL=91"),
            Generation::Turin => (8, "fmcSPL=1&blSPL=3&teeSPL=2&snpSPL=8&ucodeSPL=118"),
        };
        let base = format!("/{signer}/v1/{generation}");
        self.mock.serve(&format!("{base}/{}?{query}", "51".repeat(chip)), Reply::ok(&amd.leaf));
        self.mock.serve(&format!("{base}/cert_chain"), Reply::ok(&amd.chain));
        self.mock.serve(&format!("{base}/crl"), Reply::ok(amd.crl.as_ref().unwrap()));
        amd
    }

    fn restart(&mut self) {
        self.fetcher = Fetcher::new(self.folder.path(), self.mock.services()).unwrap();
    }

    /// Refreshes this many seconds after the start, and counts the requests that it makes.
    fn at(&mut self, seconds: u64) -> (Refresh, usize) {
        self.mock.requests();
        let refresh =
            self.fetcher.refresh(&self.request, UNIX_EPOCH + Duration::from_secs(START + seconds));
        (refresh, self.mock.state().seen.len())
    }
}

#[test]
fn amd_is_asked_once_for_each_document_even_across_a_restart() {
    for generation in Generation::ALL {
        let mut host = Host::new();
        let amd = Some(host.serve_amd(generation, Signer::Vcek, 10 * HOUR));
        let (first, requests) = host.at(0);
        assert_eq!((&first.collateral.amd, first.problems, requests), (&amd, vec![], 3));
        assert!(!host.mock.requests().concat().contains("service-key"), "NVIDIA's key went to AMD");
        host.restart();
        let (second, requests) = host.at(HOUR);
        assert_eq!((&second.collateral.amd, requests), (&amd, 0));
    }
}

#[test]
fn another_tcb_needs_another_vcek() {
    let (mut host, _) = Host::genoa();
    host.at(0);
    host.request.amd.as_mut().unwrap().tcb[7] += 1;
    assert_eq!(host.at(1).0.collateral.amd, None);
    assert!(host.mock.requests()[0].contains("ucodeSPL=92"));
}

#[test]
fn the_generation_of_a_version_2_report_is_found_and_remembered() {
    let (mut host, amd) = Host::genoa();
    host.request.amd.as_mut().unwrap().generation = None;
    let (refresh, requests) = host.at(0);
    assert_eq!((refresh.collateral.amd, refresh.problems, requests), (Some(amd), vec![], 4));
    host.restart();
    assert_eq!(host.at(60).1, 0);
}

#[test]
fn a_vlek_comes_only_from_the_hosts_table() {
    let mut host = Host::new();
    let amd = host.serve_amd(Generation::Milan, Signer::Vlek, HOUR);
    let (refresh, requests) = host.at(0);
    assert_eq!((refresh.collateral.amd, refresh.problems.len(), requests), (None, 1, 0));
    host.request.amd.as_mut().unwrap().leaf = Some(amd.leaf.clone());
    let (refresh, requests) = host.at(0);
    assert_eq!((refresh.collateral.amd, requests), (Some(amd), 2));
}

#[test]
fn a_vcek_from_the_hosts_table_covers_for_amd() {
    let (mut host, amd) = Host::genoa();
    host.mock.state().routes.retain(|(path, _), _| !path.contains("SPL"));
    assert_eq!(host.at(0).0.collateral.amd, None);
    host.request.amd.as_mut().unwrap().leaf = Some(amd.leaf.clone());
    assert_eq!(host.at(0).0.collateral.amd, Some(amd));
}

#[test]
fn a_document_is_refreshed_halfway_to_its_expiry() {
    let (mut host, old) = Host::genoa();
    host.at(0);
    let new = host.serve_amd(Generation::Genoa, Signer::Vcek, 20 * HOUR);
    let (early, requests) = host.at(5 * HOUR - 7);
    assert_eq!((early.collateral.amd.unwrap().crl, requests), (old.crl, 0));
    assert_eq!(early.again_in, Duration::from_secs(7));
    let (due, requests) = host.at(5 * HOUR);
    assert_eq!((due.collateral.amd.unwrap().crl, requests), (new.crl, 1));
}

#[test]
fn each_429_doubles_the_pause_and_retry_after_lengthens_it() {
    let (mut host, amd) = Host::genoa();
    host.mock.state().trouble = Some(Reply::status(429));
    let mut now = 0;
    for pause in [10, 20, 40] {
        let (refresh, requests) = host.at(now);
        assert_eq!((refresh.again_in.as_secs(), requests), (pause, 1));
        assert_eq!(host.at(now + pause - 1).1, 0);
        now += pause;
    }
    host.mock.state().trouble = Some(Reply::status(429).with("Retry-After: 600"));
    assert_eq!(host.at(now).0.again_in.as_secs(), 600);
    host.mock.state().trouble = None;
    assert_eq!(host.at(now + 599).0.collateral.amd, None);
    assert_eq!(host.at(now + 600).0.collateral.amd, Some(amd));

    host.mock.state().trouble = Some(Reply::status(429));
    assert_eq!(host.at(6 * HOUR).0.again_in.as_secs(), 10, "a success starts the count again");
}

#[test]
fn the_cache_rides_out_every_kind_of_outage() {
    for trouble in [
        Reply::status(503),
        Reply::status(HANG_UP),
        Reply::status(404),
        Reply::status(302).with("Location: /elsewhere"),
        Reply::ok(b"<html>Down for maintenance</html>"),
        Reply::ok(&vec![b'x'; 1 << 20]),
    ] {
        let (mut host, amd) = Host::genoa();
        host.at(0);
        host.mock.state().trouble = Some(trouble);
        host.restart();
        let (during, requests) = host.at(9 * HOUR);
        assert_eq!((during.collateral.amd.as_ref(), requests), (Some(&amd), 1));
        assert!(during.problems[0].to_string().contains("the cached copy lasts until"));

        let (late, _) = host.at(30 * HOUR);
        assert_eq!(late.collateral.amd, Some(AmdCollateral { crl: None, ..amd }));
        assert!(late.problems.last().unwrap().cause.contains("the cached copy expired"));

        host.mock.state().trouble = None;
        let new = host.serve_amd(Generation::Genoa, Signer::Vcek, 50 * HOUR);
        let (after, _) = host.at(31 * HOUR);
        assert_eq!((after.collateral.amd, after.problems), (Some(new), vec![]));
    }
}

#[test]
fn only_a_document_that_clients_cannot_do_without_is_a_gap() {
    let (mut host, amd) = Host::genoa();
    host.mock.state().trouble = Some(Reply::status(429));
    assert_eq!(host.at(0).0.gap(), Some("the Genoa VCEK"));
    host.mock.state().trouble = None;
    assert_eq!(host.at(HOUR).0.gap(), None);

    host.mock.state().trouble = Some(Reply::status(503));
    let (covered, _) = host.at(10 * HOUR - 3);
    assert!(covered.gap().is_none() && covered.again_in <= Duration::from_secs(3));
    assert_eq!(host.at(10 * HOUR).0.gap(), Some("AMD's Genoa CRL"));
    let lenient = Services { require_revocation: false, ..host.mock.services() };
    host.fetcher = Fetcher::new(host.folder.path(), lenient).unwrap();
    assert_eq!(host.at(10 * HOUR).0.gap(), None);

    // AMD lacks the VCEK of a new TCB, and the hypervisor's table has it.
    let request = host.request.amd.as_mut().unwrap();
    (request.tcb[7], request.leaf) = (200, Some(amd.leaf));
    assert_eq!(host.at(10 * HOUR).0.gap(), None);
}

#[test]
fn a_damaged_cache_is_refilled_and_a_lost_one_is_reported() {
    let (mut host, amd) = Host::genoa();
    host.at(0);
    for file in fs::read_dir(host.folder.path()).unwrap() {
        fs::write(file.unwrap().path(), "{\"version\": 1, \"fetc").unwrap();
    }
    host.restart();
    assert_eq!(host.at(1).1, 3);

    host.restart();
    fs::remove_dir_all(host.folder.path()).unwrap();
    let (refresh, _) = host.at(2);
    assert_eq!(refresh.collateral.amd, Some(amd));
    assert!(refresh.problems[0].cause.starts_with("cannot write to the cache"));
    assert_eq!(host.at(3).1, 0, "memory covers for the disk");
}

#[test]
fn intels_documents_arrive_as_the_exact_text_that_was_signed() {
    let (mut host, machine) = (Host::new(), VENDOR.tdx(&TdxPlan::default()));
    let CpuEvidence::Tdx { quote, .. } = machine.report(&[0; 64]) else { panic!() };
    host.request.intel = Some(Quote::parse(&quote).unwrap().wanted().unwrap());
    let mut intel = machine.collateral;
    for chain in [&mut intel.pck_crl_chain, &mut intel.tcb_info.chain, &mut intel.qe_identity.chain]
    {
        *chain = to_pem(chain).into();
    }
    // Writing the JSON out again would lose these spaces.
    intel.tcb_info.text.0.splice(1..1, *b"  ");

    let header = |name: &str, pem: &[u8]| {
        format!("{name}: {}", utf8_percent_encode(str::from_utf8(pem).unwrap(), NON_ALPHANUMERIC))
    };
    let signed = |key: &str, name, SignedJson { text, signature, chain }: &SignedJson| {
        let (text, signature) = (str::from_utf8(text).unwrap(), HEXUPPER.encode(signature));
        let json = format!(r#"{{"{key}": {text} ,"signature":"{signature}"}}"#);
        Reply::ok(json.as_bytes()).with(header(name, chain))
    };
    host.mock.serve("/root.der", Reply::ok(&intel.root_crl));
    host.mock.serve(
        "/sgx/certification/v4/pckcrl?ca=platform&encoding=der",
        Reply::ok(&intel.pck_crl).with(header("SGX-PCK-CRL-Issuer-Chain", &intel.pck_crl_chain)),
    );
    host.mock.serve(
        "/tdx/certification/v4/qe/identity",
        signed("enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain", &intel.qe_identity),
    );
    assert_eq!(host.at(0).0.collateral.intel, None);
    for (day, name) in [(1, "TCB-Info-Issuer-Chain"), (2, "SGX-TCB-Info-Issuer-Chain")] {
        let reply = signed("tcbInfo", name, &intel.tcb_info);
        host.mock.serve("/tdx/certification/v4/tcb?fmspc=515151515151", reply);
        let (refresh, requests) = host.at(day * 24 * HOUR);
        assert_eq!((refresh.collateral.intel.as_ref(), refresh.problems), (Some(&intel), vec![]));
        assert_eq!(requests, 4, "each is fetched daily, however long it lasts");
    }
}

#[test]
fn nvidia_gives_both_manifests_and_a_reply_for_each_certificate() {
    let (mut host, gpu) = (Host::new(), VENDOR.gpu(&GpuPlan::default()));
    let evidence = GpuEvidence {
        report: gpu.report(&[0; 32]).unwrap().into(),
        chain: gpu.chain().unwrap().into(),
    };
    host.request.nvidia = Some(evidence.wanted().unwrap());
    let mut nvidia = gpu.collateral;
    let (device, signers) = (
        Chain::parse(&evidence.chain).unwrap(),
        Rim::parse(nvidia.driver_rim.as_ref().unwrap()).unwrap().chain,
    );
    for ((certificate, issuer), reply) in
        device.links().skip(1).chain(signers.links()).zip(&nvidia.ocsp)
    {
        let route = ("/ocsp".into(), ocsp::request(certificate, issuer));
        host.mock.state().routes.insert(route, Reply::ok(reply));
    }
    let wrapped = |xml: &[u8]| {
        Reply::ok(format!(r#"{{"id":"x","rim":"{}"}}"#, BASE64.encode(xml)).as_bytes())
    };
    host.mock.serve(
        "/v1/rim/NV_GPU_VBIOS_SIM_0000_000_00000A0001",
        wrapped(nvidia.vbios_rim.as_ref().unwrap()),
    );

    let (refresh, requests) = host.at(0);
    let partial = refresh.collateral.nvidia.unwrap();
    assert_eq!((partial.driver_rim, &partial.vbios_rim, requests), (None, &nvidia.vbios_rim, 8));
    assert_eq!(refresh.problems[0].document, "NV_GPU_DRIVER_GH100_0.0.1");
    for head in host.mock.requests() {
        assert!(head.contains("authorization: Bearer service-key"));
        assert_eq!(head.starts_with("POST"), head.contains("application/ocsp-request"));
    }

    host.mock
        .serve("/v1/rim/NV_GPU_DRIVER_GH100_0.0.1", wrapped(nvidia.driver_rim.as_ref().unwrap()));
    let (refresh, requests) = host.at(10);
    let mut whole = refresh.collateral.nvidia.unwrap();
    for collateral in [&mut whole, &mut nvidia] {
        collateral.ocsp.sort_by(|a, b| a.0.cmp(&b.0));
    }
    assert_eq!((whole, requests), (nvidia, 1));

    host.request.nvidia.as_mut().unwrap().driver_rim_id = "NV_GPU_/../../other?".into();
    let (refresh, requests) = host.at(20);
    assert_eq!((refresh.collateral.nvidia.unwrap().driver_rim, requests), (None, 0));
}

#[test]
fn damaged_envelopes_give_nothing_or_a_whole_value() {
    let mut rng = fastrand::Rng::with_seed(3);
    let good = br#"{"tcbInfo":{"a":[1,"}"]},"signature":"0aFF","rim":"PHIvPg=="}"#;
    assert_eq!(split_reply(good, "tcbInfo"), Some((&br#"{"a":[1,"}"]}"#[..], vec![0x0a, 0xff])));
    assert_eq!(unwrap_rim(good).unwrap(), b"<r/>");
    for _ in 0..5000 {
        let mut bytes = good.to_vec();
        bytes[rng.usize(..good.len())] = rng.u8(..128);
        if let Some((text, _)) = split_reply(&bytes, "tcbInfo") {
            assert!(serde_json::from_slice::<serde_json::Value>(text).is_ok());
        }
        assert!(unwrap_rim(&bytes).is_none_or(|xml| xml.len() < 8));
    }
}

#[test]
fn an_endorsement_is_fetched_by_its_mrtd_and_outlasts_an_outage() {
    let endorsement =
        include_bytes!("../../../../attestation/verify/tests/simulated/endorsement.binarypb");
    let (mut host, mrtd) = (Host::new(), anchorite_protocol::Hex([0xab; 48]));
    let at = |hours: u64| UNIX_EPOCH + Duration::from_secs(START + hours * HOUR);
    assert!(host.fetcher.endorsement(mrtd, at(0)).unwrap_err().cause.contains("404"));
    let reply = Reply { body: endorsement.into(), ..Reply::status(200) };
    host.mock.serve(&format!("/ovmf_x64_csm/tdx/{mrtd}.binarypb"), reply);
    assert_eq!(*host.fetcher.endorsement(mrtd, at(1)).unwrap(), *endorsement);
    host.mock.state().trouble = Some(Reply::status(503));
    assert_eq!(*host.fetcher.endorsement(mrtd, at(100)).unwrap(), *endorsement);
}
