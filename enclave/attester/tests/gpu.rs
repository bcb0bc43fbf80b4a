//! Admitting a GPU, against a simulated device and a stand-in for NVIDIA's library.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anchorite_attester::{Attester, Card, Error, GpuDriver, GpuState, Nvml};
use anchorite_protocol::Hex;
use anchorite_simulator::{GpuPlan, SimulatedCpu, SimulatedGpu, Simulator};
use anchorite_verify::{Refusal, nvidia::opaque};

const SAFE: GpuState = GpuState { confidential: true, devtools: false, production: true };

fn machine(plan: &GpuPlan) -> (Attester, SimulatedGpu) {
    let simulator = Simulator::generate(SimulatedCpu::Tdx);
    let gpu = simulator.authority().gpu(plan);
    (Attester::simulated(simulator), gpu)
}

/// A device that can misbehave.
struct Unsteady {
    gpu: SimulatedGpu,
    ignores_nonce: bool,
    devtools: Arc<AtomicBool>,
}

impl GpuDriver for Unsteady {
    fn uuid(&self) -> Result<String, Error> {
        self.gpu.uuid()
    }

    fn state(&self) -> Result<GpuState, Error> {
        Ok(GpuState { devtools: self.devtools.load(Ordering::SeqCst), ..SAFE })
    }

    fn chain(&self) -> Result<Vec<u8>, Error> {
        self.gpu.chain()
    }

    fn report(&self, nonce: &[u8; 32]) -> Result<Vec<u8>, Error> {
        self.gpu.report(if self.ignores_nonce { &[0; 32] } else { nonce })
    }

    fn set_ready(&self, ready: bool) -> Result<(), Error> {
        self.gpu.set_ready(ready)
    }
}

#[test]
fn only_a_gpu_in_a_safe_mode_is_set_ready() {
    for (state, complaint) in [
        (SAFE, None),
        (GpuState { confidential: false, ..SAFE }, Some("confidential mode is off")),
        (GpuState { devtools: true, ..SAFE }, Some("developer tools are on")),
        (GpuState { production: false, ..SAFE }, Some("it is not in a production environment")),
    ] {
        let (attester, gpu) = machine(&GpuPlan { state, ..GpuPlan::default() });
        match attester.with_gpu(gpu.clone()) {
            Ok(attester) => {
                assert!(complaint.is_none() && attester.wanted().unwrap().nvidia.is_some())
            }
            Err(error) => assert!(matches!(error, Error::GpuMode(why) if Some(why) == complaint)),
        }
        assert_eq!(gpu.is_ready(), complaint.is_none());
    }
}

#[test]
fn a_gpu_whose_report_fails_is_not_set_ready() {
    let mut plan = GpuPlan::default();
    plan.opaque.retain(|(kind, _)| *kind != opaque::FWID);
    let (attester, gpu) = machine(&plan);
    assert!(matches!(attester.with_gpu(gpu.clone()), Err(Error::Evidence(Refusal::Fwid(_)))));
    assert!(!gpu.is_ready());

    let (attester, gpu) = machine(&GpuPlan::default());
    let replaying = Unsteady { gpu: gpu.clone(), ignores_nonce: true, devtools: Arc::default() };
    assert!(matches!(attester.with_gpu(replaying), Err(Error::Evidence(Refusal::GpuNonce(_)))));
    assert!(!gpu.is_ready());
}

#[test]
fn a_change_of_mode_stops_the_evidence_and_the_gpu() {
    let ((attester, gpu), devtools) = (machine(&GpuPlan::default()), Arc::<AtomicBool>::default());
    let device = Unsteady { gpu: gpu.clone(), ignores_nonce: false, devtools: devtools.clone() };
    let attester = attester.with_gpu(device).unwrap();
    assert!(attester.evidence(&[0; 64]).is_ok() && gpu.is_ready());
    devtools.store(true, Ordering::SeqCst);
    assert!(matches!(attester.evidence(&[0; 64]), Err(Error::GpuMode(_))));
    assert!(!gpu.is_ready());
}

#[test]
fn the_boots_report_is_made_once_and_an_exchanges_each_time() {
    let (attester, gpu) = machine(&GpuPlan::default());
    let attester = attester.with_gpu(gpu).unwrap();
    let for_boot = |data| attester.evidence_with_boot_report(&[data; 64], Hex([5; 32])).unwrap();
    let fresh = || attester.evidence(&[1; 64]).unwrap();
    // Each report holds a random nonce of the GPU's own.
    assert_ne!(fresh().gpu, fresh().gpu);
    assert!(for_boot(1).gpu == for_boot(2).gpu && for_boot(1).cpu != for_boot(2).cpu);
}

fn compile_nvml(folder: &Path, settings: &str) {
    let compiled = Command::new("cc")
        .args(["-shared", "-fPIC", "tests/nvml_stand_in.c", "-o"])
        .arg(folder.join("libnvidia-ml.so.1"))
        .args(settings.split_whitespace().map(|setting| format!("-D{setting}")))
        .status();
    assert!(compiled.unwrap().success());
}

fn nvml(gpus: u32, [environment, feature, devtools]: [u32; 3]) -> Result<Nvml, Error> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let state = format!("ENVIRONMENT={environment} FEATURE={feature} DEVTOOLS={devtools}");
    compile_nvml(folder.path(), &format!("GPUS={gpus} {state}"));
    Nvml::open(&[folder.path().into()])
}

#[test]
fn nvml_gives_the_state_before_the_gpu_is_ready() {
    for (raw, state) in [
        ([2, 1, 0], SAFE),
        ([1, 1, 0], GpuState { production: false, ..SAFE }),
        ([2, 0, 0], GpuState { confidential: false, ..SAFE }),
        ([2, 1, 1], GpuState { devtools: true, ..SAFE }),
    ] {
        assert_eq!(nvml(1, raw).unwrap().state().unwrap(), state);
    }
}

#[test]
fn nvml_carries_the_nonce_the_attestation_chain_and_the_ready_state() {
    let nvml = nvml(1, [2, 1, 0]).unwrap();
    assert_eq!(nvml.chain().unwrap(), b"attestation");
    assert_eq!(nvml.report(&[0; 32]).unwrap(), [0; 33]);
    nvml.set_ready(true).unwrap();
    assert_eq!(nvml.report(&[1; 32]).unwrap(), [1; 33]);
}

#[test]
fn nvml_needs_its_library_and_exactly_one_gpu() {
    for count in [0, 2] {
        assert!(matches!(nvml(count, [2, 1, 0]), Err(Error::GpuCount(seen)) if seen == count));
    }
    let folder = tempfile::tempdir().unwrap();
    let absent = Nvml::load(folder.path().join("absent.so").as_os_str());
    assert!(matches!(absent, Err(Error::NoDriver)));
}

/// Each target as the end of its UUID and the names of its own nodes.
fn survey(settings: &str, uuid: Option<&str>) -> Result<(bool, Vec<String>), Error> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let root = folder.path();
    compile_nvml(root, settings);
    for path in ["dev/nvidia-caps", "proc/driver/nvidia-caps"] {
        fs::create_dir_all(root.join(path)).unwrap();
    }
    let minors = "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi1/ci1/access 14\n\
                  gpu0/gi2/access 21\ngpu0/gi2/ci0/access 22\ngpu0/gi3/access 30\n";
    fs::write(root.join("proc/driver/nvidia-caps/mig-minors"), minors).unwrap();
    for minor in [12, 13, 14, 21, 22] {
        fs::write(root.join(format!("dev/nvidia-caps/nvidia-cap{minor}")), "").unwrap();
    }
    let card = Card::find(&[root.into()], root, uuid)?;
    let targets = card.targets.iter().map(|target| {
        let own = target.nodes[3..].iter().map(|node| node.file_name().unwrap().to_str().unwrap());
        format!("{} {}", &target.uuid[38..], own.collect::<Vec<_>>().join(" "))
    });
    Ok((card.partitioned, targets.collect()))
}

#[test]
fn the_survey_takes_one_whole_gpu_and_never_calls_it_partitioned() {
    let second = "GPU-00000000-0000-0000-0000-000000000002";
    assert_eq!(survey("GPUS=2", None).unwrap(), (false, vec!["01 nvidia0".into()]));
    assert_eq!(survey("GPUS=2", Some(second)).unwrap(), (false, vec!["02 nvidia1".into()]));
    assert!(matches!(survey("GPUS=1", Some(second)), Err(Error::NoGpu(_))));
    assert!(matches!(survey("GPUS=0", None), Err(Error::NoGpu(_))));
}

#[test]
fn the_survey_takes_no_two_instances_that_share_memory() {
    let own = ["10 nvidia0 nvidia-cap12 nvidia-cap13", "20 nvidia0 nvidia-cap21 nvidia-cap22"];
    assert_eq!(survey("INSTANCES=10,11,0,20", None).unwrap(), (true, own.map(Into::into).into()));
    assert!(matches!(survey("INSTANCES=0", None), Err(Error::NoInstances)));
    assert!(matches!(survey("INSTANCES=30", None), Err(Error::NoCapability(_))));
}
