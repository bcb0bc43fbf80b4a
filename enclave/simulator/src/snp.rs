//! A simulated SEV-SNP machine.

use anchorite_verify::{
    AmdCollateral, CpuEvidence,
    pki::write::{integer, tagged},
    snp::{Cpuid, Generation, REPORT_BYTES, SIGNED_BYTES, Signer, Tcb, usual_cpu},
};

use super::{
    Authority, CertificatePlan, CrlPlan,
    pki::{Algorithm, Key, chain},
    put, sha384,
};

/// The arc of AMD's certificate extensions.
pub const AMD: &str = "1.3.6.1.4.1.3704.1";
pub(super) const MEASUREMENT_OFFSET: usize = 0x090;

/// What a simulated machine will sign and present.
#[derive(Clone)]
pub struct SnpPlan {
    /// All but the report data and the signature.
    pub report: [u8; REPORT_BYTES],
    pub intermediate: CertificatePlan,
    pub leaf: CertificatePlan,
    pub crl: Option<CrlPlan>,
}

impl SnpPlan {
    /// A machine with nothing wrong.
    pub fn new(generation: Generation, signer: Signer) -> Self {
        let tcb = match generation {
            Generation::Milan => [4, 0, 0, 0, 0, 0, 31, 222],
            Generation::Genoa => [12, 0, 0, 0, 0, 0, 30, 91],
            Generation::Turin => [1, 3, 2, 8, 0, 0, 0, 118],
        };
        let Cpuid { family, model, stepping } = usual_cpu(generation);
        let mut report = [0; REPORT_BYTES];
        put(&mut report, 0x000, &5u32.to_le_bytes());
        put(&mut report, 0x008, &0x30000u64.to_le_bytes());
        put(&mut report, 0x034, &1u32.to_le_bytes());
        // The alias check is complete, and SMT is off.
        report[0x040] = 1 << 5;
        put(&mut report, MEASUREMENT_OFFSET, &measurement());
        put(&mut report, 0x160, &[0xff; 32]);
        put(&mut report, 0x188, &[family, model, stepping]);
        for offset in [0x038, 0x180, 0x1e0, 0x1f0] {
            put(&mut report, offset, &tcb);
        }

        let (prefix, leaf_name) = match signer {
            Signer::Vcek => ("SEV", "SEV-VCEK"),
            Signer::Vlek => ("SEV-VLEK", "SEV-VLEK"),
        };
        let mut leaf = CertificatePlan::leaf(leaf_name, 0);
        let mut set = |arc: &str, value| leaf.set(&format!("{AMD}.{arc}"), value);
        let text = |text: &str| tagged(0x16, text.as_bytes());
        let Tcb { fmc, bootloader, tee, snp, microcode } = Tcb::new(generation, tcb);
        set("2", text(&generation.to_string()));
        for (arc, version) in [("3.1", bootloader), ("3.2", tee), ("3.3", snp), ("3.8", microcode)]
        {
            set(arc, integer(version.into()));
        }
        if generation == Generation::Turin {
            set("3.9", integer(fmc.into()));
        }
        if signer == Signer::Vcek {
            let chip_id = vec![0x51; generation.chip_id_bytes()];
            put(&mut report, 0x1a0, &chip_id);
            set("4", chip_id);
        } else {
            report[0x48] = 1 << 2;
            set("5", text("CN=simulated.invalid"));
        }
        let intermediate = CertificatePlan::authority(&format!("{prefix}-{generation}"), 2);
        Self { report, intermediate, leaf, crl: Some(CrlPlan::default()) }
    }
}

/// A simulator measures nothing. This only stands where a launch digest would.
pub(super) fn measurement() -> [u8; 48] {
    sha384(b"anchorite simulated launch")
}

pub struct SnpMachine {
    report: [u8; REPORT_BYTES],
    key: std::sync::Arc<Key>,
    pub collateral: AmdCollateral,
}

impl Authority {
    pub fn snp(&self, plan: &SnpPlan) -> SnpMachine {
        let intermediate = self.root.issue(&plan.intermediate, self.intermediate_key.clone());
        let leaf = intermediate.issue(&plan.leaf, Key::generate(Algorithm::P384));
        let collateral = AmdCollateral {
            leaf: leaf.certificate.into(),
            chain: chain(&[&intermediate, &self.root]).into(),
            crl: plan.crl.as_ref().map(|crl| self.root.crl(crl).into()),
        };
        SnpMachine { report: plan.report, key: leaf.key, collateral }
    }
}

impl SnpMachine {
    pub fn report(&self, report_data: &[u8; 64]) -> CpuEvidence {
        let mut report = self.report;
        put(&mut report, 0x50, report_data);
        let mut signature = self.key.sign_raw(&report[..SIGNED_BYTES]);
        for (index, number) in signature.chunks_mut(48).enumerate() {
            number.reverse();
            put(&mut report, SIGNED_BYTES + 72 * index, number);
        }
        CpuEvidence::Snp { report: report.into() }
    }
}
