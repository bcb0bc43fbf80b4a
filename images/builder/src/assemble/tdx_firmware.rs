//! Debian's IntelTdx firmware, which measures into the RTMRs alone.

use anyhow::{Context, Result, ensure};

use super::firmware::module_names;

/// The driver that measures into the RTMRs. It has "Tcg" in its name, as each TPM driver has.
const RTMR_DRIVER: &str = "TdTcg2Dxe";
/// The volume's header and the store's, which give their kinds and sizes.
const STORE_HEADER_BYTES: usize = 100;

/// Debian's variable store enrols Microsoft's keys, which would refuse our kernel. TDX measures
/// the store in RTMR0, so a blank one leaves MRTD as it is.
pub fn prepare(mut firmware: Vec<u8>, blank_store: &[u8]) -> Result<Vec<u8>> {
    check(&module_names(&firmware)?)?;
    let store = firmware.get_mut(..blank_store.len()).context("it is cut short")?;
    let header = blank_store.get(..STORE_HEADER_BYTES).context("the blank store is cut short")?;
    ensure!(store.starts_with(header), "it does not start with a variable store of that size");
    store.copy_from_slice(blank_store);
    Ok(firmware)
}

/// Any TPM is the host's. A boot stage that measured into it would leave the RTMRs open to forgery.
fn check(modules: &[String]) -> Result<()> {
    let is_for_a_tpm = |name: &&str| {
        let lower = name.to_lowercase();
        !name.starts_with("TdTcg2") && (lower.contains("tcg") || lower.contains("tpm"))
    };
    let drivers: Vec<_> = modules.iter().map(String::as_str).filter(is_for_a_tpm).collect();
    ensure!(drivers.is_empty(), "it has TPM drivers: {}", drivers.join(", "));
    ensure!(modules.iter().any(|name| name == RTMR_DRIVER), "it has no {RTMR_DRIVER}");
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn firmware_with_a_tpm_driver_or_without_the_rtmr_driver_is_refused() {
        let check = |names: &str| {
            let names: Vec<_> = names.split(' ').map(String::from).collect();
            super::check(&names).map_err(|error| error.to_string())
        };
        assert_eq!(check("BdsDxe TdTcg2Dxe"), Ok(()));
        assert_eq!(check("BdsDxe").unwrap_err(), "it has no TdTcg2Dxe");
        let error = check("TdTcg2Dxe Tcg2Dxe TpmMmioSevDecryptPei").unwrap_err();
        assert_eq!(error, "it has TPM drivers: Tcg2Dxe, TpmMmioSevDecryptPei");
    }
}
