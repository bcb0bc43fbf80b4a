//! Collection through configfs-tsm, against a stand-in that behaves as the kernel's ABI describes.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, MutexGuard},
    time::SystemTime,
};

use anchorite_attester::{
    Attester, Error,
    tsm::{Kernel, Linux, certificate_in_table},
};
use anchorite_protocol::{Binding, Hex, Platform};
use anchorite_simulator::{Authority, GpuPlan, SimulatedCpu, SnpPlan, TdxPlan};
use anchorite_verify::{
    Attestation, Collateral, CpuEvidence, Evidence, MAX_COLLATERAL_BYTES, Policy, check_evidence,
    save_evidence,
    snp::{Generation, Signer},
};

static VENDOR: LazyLock<Authority> = LazyLock::new(|| Authority::generate(SimulatedCpu::Tdx));
const VCEK_GUID: [u8; 16] = *b"\x63\xda\x75\x8d\xe6\x64\x45\x64\xad\xc5\xf4\xb9\x3b\xe8\xac\xcd";

type Firmware = Box<dyn Fn(&[u8; 64]) -> CpuEvidence + Send>;

#[derive(Default)]
struct Request {
    inblob: Vec<u8>,
    privlevel: u8,
    generation: u64,
    failed: bool,
}

struct State {
    provider: &'static str,
    firmware: Firmware,
    requests: HashMap<PathBuf, Request>,
    auxblob: Vec<u8>,
    event_log: Option<Vec<u8>>,
    privlevel_floor: u8,
    /// How many requests fail, and with which errno. With 0 they give an empty quote.
    failures: (u32, i32),
    intruder: bool,
    mounted: bool,
}

#[derive(Clone)]
struct StandIn(Arc<Mutex<State>>);

impl StandIn {
    fn new(provider: &'static str, firmware: Firmware) -> Self {
        Self(Arc::new(Mutex::new(State {
            provider,
            firmware,
            requests: HashMap::new(),
            auxblob: Vec::new(),
            event_log: None,
            privlevel_floor: 0,
            failures: (0, 0),
            intruder: false,
            mounted: true,
        })))
    }

    fn snp(generation: Generation) -> (Self, Collateral) {
        let machine = VENDOR.snp(&SnpPlan::new(generation, Signer::Vcek));
        let collateral = Collateral { amd: Some(machine.collateral.clone()), ..Default::default() };
        (Self::new("sev_guest\n", Box::new(move |data| machine.report(data))), collateral)
    }

    fn tdx() -> (Self, Collateral) {
        let machine = VENDOR.tdx(&TdxPlan::default());
        let collateral =
            Collateral { intel: Some(machine.collateral.clone()), ..Default::default() };
        (Self::new("tdx_guest\n", Box::new(move |data| machine.report(data))), collateral)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn attester(&self) -> Result<Attester, Error> {
        Attester::on_kernel(self.clone())
    }
}

impl Kernel for StandIn {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        if !state.mounted || path.parent() != Some("/sys/kernel/config/tsm/report".as_ref()) {
            return Err(ErrorKind::NotFound.into());
        }
        match state.requests.insert(path.into(), Request::default()) {
            Some(_) => Err(ErrorKind::AlreadyExists.into()),
            None => Ok(()),
        }
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.state().requests.remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let state = &mut *self.state();
        let request = state.requests.get_mut(path.parent().unwrap()).ok_or(ErrorKind::NotFound)?;
        match path.file_name().unwrap().to_str().unwrap() {
            "inblob" => request.inblob = bytes.into(),
            "privlevel" => request.privlevel = str::from_utf8(bytes).unwrap().parse().unwrap(),
            _ => return Err(ErrorKind::PermissionDenied.into()),
        }
        request.generation += 1 + u64::from(state.intruder);
        Ok(())
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let state = &mut *self.state();
        if path == "/sys/firmware/acpi/tables/data/CCEL" {
            return state.event_log.clone().ok_or(ErrorKind::NotFound.into());
        }
        let request = state.requests.get_mut(path.parent().unwrap()).ok_or(ErrorKind::NotFound)?;
        let snp = state.provider.starts_with("sev");
        let mut bytes = match path.file_name().unwrap().to_str().unwrap() {
            "provider" => state.provider.into(),
            "generation" => format!("{}\n", request.generation).into(),
            "privlevel_floor" if snp => format!("{}\n", state.privlevel_floor).into(),
            "auxblob" if snp => state.auxblob.clone(),
            // The kernel keeps a directory's first answer.
            "outblob" if request.failed || state.failures.0 > 0 => {
                (request.failed, state.failures.0) = (true, state.failures.0.saturating_sub(1));
                match state.failures.1 {
                    0 => Vec::new(),
                    errno => return Err(io::Error::from_raw_os_error(errno)),
                }
            }
            "outblob" if request.privlevel < state.privlevel_floor => {
                return Err(ErrorKind::InvalidInput.into());
            }
            "outblob" => {
                let data = request.inblob.as_slice().try_into().or(Err(ErrorKind::InvalidInput))?;
                let (CpuEvidence::Snp { report: blob } | CpuEvidence::Tdx { quote: blob, .. }) =
                    (state.firmware)(data);
                blob.0
            }
            _ => return Err(ErrorKind::NotFound.into()),
        };
        bytes.truncate(limit);
        Ok(bytes)
    }
}

/// The report data of evidence that verifies, or else the first refusal's code.
fn verified(evidence: Evidence) -> String {
    let binding = Binding { nonce: Hex([0; 32]), exporter: Hex([0; 32]) };
    let mut files = save_evidence(&Attestation::new(binding, String::new(), evidence));
    files.remove("connection.json");
    let policy = Policy::from_file(format!("simulated_root = '{}'", VENDOR.root()).as_bytes());
    let appraisal = check_evidence(&files, Some(&policy.unwrap()), SystemTime::now());
    match appraisal.refusals().first() {
        Some(refusal) => refusal.code().into(),
        None => appraisal.to_json()["report_data"].as_str().unwrap().into(),
    }
}

fn table(entries: &[([u8; 16], &[u8])]) -> Vec<u8> {
    let (mut head, mut data) = (Vec::new(), Vec::new());
    for (guid, certificate) in entries {
        let offset = 24 * (entries.len() + 1) + data.len();
        head.extend(guid);
        head.extend([offset, certificate.len()].map(|n| (n as u32).to_le_bytes()).as_flattened());
        data.extend(*certificate);
    }
    [head, vec![0; 24], data].concat()
}

#[test]
fn evidence_verifies_once_the_hosts_collateral_is_stapled() {
    for ((kernel, collateral), platform) in
        [(StandIn::snp(Generation::Turin), Platform::Snp), (StandIn::tdx(), Platform::Tdx)]
    {
        let attester = kernel.attester().unwrap();
        let wanted = attester.wanted().unwrap();
        assert_eq!(attester.platform(), platform);
        assert_eq!([wanted.amd.is_some(), wanted.intel.is_none()], [platform == Platform::Snp; 2]);
        assert_eq!(verified(attester.evidence(&[7; 64]).unwrap()), "Missing");

        attester.staple(collateral).unwrap();
        attester.staple(Collateral::default()).unwrap();
        std::thread::scope(|scope| {
            for byte in 1..5 {
                let attester = &attester;
                scope.spawn(move || {
                    let evidence = attester.evidence(&[byte; 64]).unwrap();
                    assert_eq!(verified(evidence), Hex([byte; 64]).to_string());
                });
            }
        });
        assert!(kernel.state().requests.is_empty(), "a request's directory stayed behind");
    }
}

#[test]
fn only_wanted_collateral_of_a_bounded_size_is_stapled() {
    let ((kernel, good), (_, unwanted)) = (StandIn::snp(Generation::Milan), StandIn::tdx());
    let (attester, mut huge) = (kernel.attester().unwrap(), good.clone());
    huge.amd.as_mut().unwrap().crl = Some(vec![0; MAX_COLLATERAL_BYTES].into());
    attester.staple(good.clone()).unwrap();
    attester.staple(unwanted).unwrap();
    assert!(matches!(attester.staple(huge), Err(Error::CollateralSize(_))));
    assert_eq!(attester.evidence(&[0; 64]).unwrap().collateral, good);
}

#[test]
fn the_request_follows_the_latest_report_and_the_hosts_table() {
    let (kernel, collateral) = StandIn::snp(Generation::Milan);
    let (attester, leaf) = (kernel.attester().unwrap(), collateral.amd.unwrap().leaf);
    let before = attester.wanted().unwrap().amd.unwrap();
    assert_eq!(
        (before.generation, before.tcb[7], before.leaf),
        (Some(Generation::Milan), 222, None)
    );

    let mut plan = SnpPlan::new(Generation::Milan, Signer::Vcek);
    plan.report[0x187] = 223;
    let updated = VENDOR.snp(&plan);
    kernel.state().firmware = Box::new(move |data| updated.report(data));
    kernel.state().auxblob = table(&[([9; 16], b"another"), (VCEK_GUID, &leaf)]);
    attester.evidence(&[0; 64]).unwrap();
    let after = attester.wanted().unwrap().amd.unwrap();
    assert_eq!((after.tcb[7], after.leaf), (223, Some(leaf)));
}

#[test]
fn a_damaged_table_gives_part_of_itself_or_nothing() {
    let good = table(&[(VCEK_GUID, b"certificate")]);
    assert_eq!(certificate_in_table(&good, Signer::Vcek), Some(&b"certificate"[..]));
    assert_eq!(certificate_in_table(&good, Signer::Vlek), None);
    assert_eq!(certificate_in_table(&[&[0; 24], &good[..]].concat(), Signer::Vcek), None);
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..5000 {
        let mut bytes = good[..rng.usize(24..=good.len())].to_vec();
        bytes[rng.usize(16..24)] = rng.u8(..);
        assert!(
            certificate_in_table(&bytes, Signer::Vcek).is_none_or(|it| it.len() <= bytes.len())
        );
    }
}

#[test]
fn the_event_log_travels_without_its_padding() {
    let ((kernel, _), log) = (StandIn::tdx(), TdxPlan::default().event_log.unwrap());
    kernel.state().event_log = Some([&log[..], &[0xff; 1 << 18]].concat());
    let evidence = kernel.attester().unwrap().evidence(&[0; 64]).unwrap();
    assert!(
        matches!(evidence.cpu, CpuEvidence::Tdx { event_log: Some(sent), .. } if sent.0 == log)
    );
}

#[test]
fn a_failed_quote_is_asked_for_again_and_then_blamed_on_the_quote_service() {
    let (empty, busy, no_data, timed_out) = (0, 16, 61, 110);
    for errno in [empty, busy, no_data, timed_out] {
        let (kernel, _) = StandIn::tdx();
        kernel.state().failures = (2, errno);
        let attester = kernel.attester().unwrap();
        kernel.state().failures.0 = u32::MAX;
        let error = attester.evidence(&[0; 64]).unwrap_err();
        assert!(error.to_string().contains("quote service"), "{error}");
        assert!(kernel.state().requests.is_empty());
    }
}

#[test]
fn a_wiped_snp_key_is_told_from_a_failure_that_may_pass() {
    let (kernel, _) = StandIn::snp(Generation::Genoa);
    let (attester, enotty, eio) = (kernel.attester().unwrap(), 25, 5);
    kernel.state().failures = (1, enotty);
    assert!(matches!(attester.try_cpu(), Err(Error::KeyWiped)));
    kernel.state().failures = (1, eio);
    assert!(matches!(attester.try_cpu(), Err(Error::Device { .. })));
}

#[test]
fn a_guest_under_an_svsm_asks_for_its_own_level() {
    let (kernel, _) = StandIn::snp(Generation::Genoa);
    kernel.state().privlevel_floor = 2;
    assert_eq!(kernel.attester().unwrap().platform(), Platform::Snp);
}

#[test]
fn each_fault_of_the_device_is_an_error_and_never_a_fallback() {
    let error = |change: fn(&mut State)| {
        let (kernel, _) = StandIn::snp(Generation::Genoa);
        change(&mut kernel.state());
        kernel.attester().err().unwrap()
    };
    assert!(matches!(error(|state| state.mounted = false), Error::NoDevice(_)));
    assert!(matches!(error(|state| state.provider = "arm_cca_guest\n"), Error::Provider(_)));
    assert!(matches!(error(|state| state.intruder = true), Error::Interference));
    assert!(matches!(
        error(|state| state.auxblob = vec![0; 1 << 20]),
        Error::Device { step: "auxblob", .. }
    ));
    let garbage = error(|state| {
        state.firmware = Box::new(|data| CpuEvidence::Snp { report: (*data).into() })
    });
    assert!(matches!(garbage, Error::Evidence(_)));
}

#[test]
fn hardware_never_admits_a_simulated_gpu() {
    let gpu = VENDOR.gpu(&GpuPlan::default());
    let error = StandIn::tdx().0.attester().unwrap().with_gpu(gpu.clone()).err().unwrap();
    assert!(error.to_string().contains("simulated") && !gpu.is_ready());
}

#[test]
fn the_real_file_operations_create_no_file_and_read_no_more_than_asked() {
    let folder = tempfile::tempdir().unwrap();
    let (request, file) = (folder.path().join("request"), folder.path().join("inblob"));
    Linux.create_dir(&request).unwrap();
    assert!(Linux.create_dir(&request).is_err());
    Linux.remove_dir(&request).unwrap();
    assert!(Linux.write(&file, b"data").is_err());
    std::fs::write(&file, "").unwrap();
    Linux.write(&file, b"data").unwrap();
    assert_eq!(Linux.read(&file, 3).unwrap(), b"dat");
}
