//! Writes simulated evidence into the corpus of each attestation fuzz target. `tests/fuzz/run` calls it.

use std::{env, error::Error, fs, path::PathBuf};

use anchorite_attester::Attester;
use anchorite_protocol::{Binding, Hex};
use anchorite_simulator::{SimulatedCpu, Simulator};
use anchorite_verify::{Attestation, PolicySeed, policy_template, save_evidence};

fn main() -> Result<(), Box<dyn Error>> {
    let corpus = PathBuf::from(env::args_os().nth(1).ok_or("usage: fuzz_seeds FOLDER")?);
    for cpu in [SimulatedCpu::Snp, SimulatedCpu::Tdx] {
        let seed = |target: &str, name: &str, bytes: &[u8]| {
            fs::create_dir_all(corpus.join(target))?;
            fs::write(
                corpus.join(target).join(format!("{cpu:?}-{}", name.replace('/', "-"))),
                bytes,
            )
        };
        let simulator = Simulator::generate(cpu);
        let trusted =
            PolicySeed { measurements: vec![simulator.measurement()], ..Default::default() };
        seed("policy", "template", policy_template(&trusted).as_bytes())?;
        seed("policy", "simulator", simulator.expose_file().as_bytes())?;

        let binding = Binding { nonce: Hex([1; 32]), exporter: Hex([2; 32]) };
        let attester = Attester::simulated_with_gpu(simulator)?;
        let claims = serde_json::json!({
            "version": 1, "tenant": "a".repeat(32), "cell_key": binding.nonce, "boot_ca": binding.nonce,
            "release": "0", "platform": "simulated", "isolation": "process", "wipe_delay_ms": 0,
            "model": {"name": "seed", "precision": "q8", "digest": binding.nonce},
            "sandbox": ["seccomp"], "traffic_shaping": "none", "device": "cuda",
            "weight_placement": "private", "gpu": attester.gpu_claim(),
        });
        let evidence = attester.evidence(&binding.report_data(&claims.to_string()))?;
        if let Some(intel) = &evidence.collateral.intel {
            let text = str::from_utf8(&intel.tcb_info.text)?;
            let reply = format!(r#"{{"tcbInfo":{text},"signature":"00","rim":"PHIvPg=="}}"#);
            seed("collateral", "reply", reply.as_bytes())?;
        }
        let attestation = Attestation::new(binding, claims.to_string(), evidence);
        seed("attestation", "json", &serde_json::to_vec(&attestation)?)?;
        for (name, bytes) in save_evidence(&attestation) {
            let target = match name.as_str() {
                "report.bin" => "snp",
                "quote.bin" | "ccel.bin" => "tdx",
                "gpu/report.bin" => "gpu_report",
                "collateral.json" | "connection.json" => "collateral",
                _ if name.ends_with(".xml") => "rim",
                _ => "pki",
            };
            seed(target, &name, &bytes)?;
        }
        let entry = [
            0x63da758d_e664_4564_adc5_f4b93be8accd_u128.to_be_bytes().as_slice(),
            &[48, 0, 0, 0, 4, 0, 0, 0],
        ]
        .concat();
        seed("snp", "table", &[&entry[..], &[0; 24], b"VCEK"].concat())?;
    }
    Ok(())
}
