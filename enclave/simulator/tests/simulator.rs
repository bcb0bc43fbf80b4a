//! The simulator as the supervisor uses it, from its file to a client's verdict.

use std::time::SystemTime;

use anchorite_attester::Attester;
use anchorite_protocol::*;
use anchorite_simulator::{SimulatedCpu, Simulator};
use anchorite_verify::{Attestation, Expected, Policy, PolicySeed, policy_template};

fn exchange(attester: &Attester) -> (Attestation, Expected) {
    let binding = Binding { nonce: Hex(random()), exporter: Hex(random()) };
    let (tenant, cell_key, boot_ca) =
        (PublicKey(Hex([1; 32])).tenant_id(), Hex([2; 32]), Hex([3; 32]));
    let claims = Claims {
        version: CLAIMS_VERSION,
        tenant,
        cell_key,
        boot_ca,
        release: "0.1.0".into(),
        platform: attester.platform(),
        model: ModelClaim { name: "model".into(), precision: Precision::Q8, digest: Hex([4; 32]) },
        isolation: Isolation::Process,
        sandbox: vec![SandboxLayer::Seccomp, SandboxLayer::Landlock],
        wipe_delay_ms: 0,
        traffic_shaping: TrafficShaping::FixedSize,
        device: if attester.gpu_claim().is_some() { Device::Cuda } else { Device::Cpu },
        weight_placement: WeightPlacement::Private,
        gpu: attester.gpu_claim(),
    };
    let claims = serde_json::to_string(&claims).unwrap();
    let evidence = attester.evidence(&binding.report_data(&claims)).unwrap();
    (Attestation::new(binding, claims, evidence), Expected { tenant, binding, cell_key, boot_ca })
}

#[test]
fn a_restart_from_the_file_satisfies_the_same_policy_with_or_without_a_gpu() {
    for cpu in [SimulatedCpu::Snp, SimulatedCpu::Tdx] {
        let first = Simulator::generate(cpu);
        let template = policy_template(&PolicySeed {
            simulated_root: Some(first.root()),
            measurements: vec![first.measurement()],
            any_model: true,
            ..PolicySeed::default()
        });
        let refusals = |policy: &str, (attestation, expected): &(Attestation, Expected)| {
            let policy = Policy::from_file(policy.as_bytes()).unwrap();
            let appraisal = policy.appraise(attestation, expected, SystemTime::now());
            Vec::from_iter(appraisal.refusals().iter().map(|it| it.code())).join(" ")
        };
        let needs_gpu = template.replace("required = false", "required = true");
        let restart = || Simulator::from_file(first.expose_file().as_bytes()).unwrap();
        let (plain, with_gpu) =
            (Attester::simulated(restart()), Attester::simulated_with_gpu(restart()).unwrap());
        assert_eq!((plain.wanted(), with_gpu.wanted()), (None, None));
        assert_eq!(refusals(&template, &exchange(&plain)), "");
        assert_eq!(refusals(&needs_gpu, &exchange(&plain)), "GpuMissing");

        let (earlier, mut later) = (exchange(&with_gpu), exchange(&with_gpu));
        assert_eq!(earlier.0.claims, later.0.claims, "claims are frozen for the boot");
        assert_eq!(refusals(&needs_gpu, &later), "");
        later.0.evidence.gpu = earlier.0.evidence.gpu;
        assert_eq!(refusals(&needs_gpu, &later), "GpuNonce");
    }
}

#[test]
fn a_damaged_file_gives_one_line_that_holds_no_key() {
    let file = Simulator::generate(SimulatedCpu::Tdx).expose_file();
    let error = |text: &str| Simulator::from_file(text.as_bytes()).err().map(|it| it.to_string());
    assert!(error(&file.replace("version = 1", "version = 2")).unwrap().contains("not 2"));
    assert_eq!(error(&file.replace("\"tdx\"", "\"snp\"")).unwrap(), "`root_key` is damaged");
    let swapped = file.replace("root_key", "KEY").replace("intermediate_key", "root_key");
    let swapped = swapped.replace("KEY =", "intermediate_key =");
    assert_eq!(error(&swapped).unwrap(), "`root_certificate` is damaged");

    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let (mut text, at) = (file.to_string(), rng.usize(..file.len()));
        text.replace_range(at..=at, &rng.char(' '..='~').to_string());
        assert!(error(&text).is_none_or(|line| !line.contains('\n') && line.len() < 200));
    }
}
