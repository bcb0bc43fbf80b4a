//! Intel's TCB info and QE identity, and the status that they give a machine.

use std::collections::BTreeSet;

use anchorite_evidence::{
    reader::field,
    refusal::{Refusal, found, listed, malformed},
    tdx::{Pck, Quote},
};
use anchorite_text::Hex;
use serde::Deserialize;

use crate::{Period, TcbStatus, Time};

/// What both of Intel's documents start with.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heading {
    pub(crate) id: String,
    pub(crate) version: u32,
    issue_date: Time,
    next_update: Time,
    pub(crate) tcb_evaluation_data_number: u32,
}

impl Heading {
    pub fn parse(text: &[u8]) -> Result<Self, Refusal> {
        serde_json::from_slice(text).map_err(|error| malformed("TCB info or QE identity", error))
    }

    pub fn validity(&self) -> Period {
        Period { from: self.issue_date, until: self.next_update }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TcbInfo {
    fmspc: Hex<6>,
    pce_id: Hex<2>,
    tcb_type: u32,
    tdx_module: Module,
    #[serde(default)]
    tdx_module_identities: Vec<Module>,
    tcb_levels: Vec<Level<PlatformTcb>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Module {
    #[serde(default)]
    id: String,
    mrsigner: Hex<48>,
    attributes: Hex<8>,
    attributes_mask: Hex<8>,
    #[serde(default)]
    tcb_levels: Vec<Level<Version>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct QeIdentity {
    miscselect: Hex<4>,
    miscselect_mask: Hex<4>,
    attributes: Hex<16>,
    attributes_mask: Hex<16>,
    mrsigner: Hex<32>,
    isvprodid: u16,
    tcb_levels: Vec<Level<Version>>,
}

#[derive(Deserialize)]
struct Level<T> {
    tcb: T,
    #[serde(flatten)]
    standing: Standing,
}

#[derive(Deserialize)]
struct Version {
    isvsvn: u16,
}

#[derive(Deserialize)]
struct PlatformTcb {
    sgxtcbcomponents: [Component; 16],
    pcesvn: u16,
    tdxtcbcomponents: [Component; 16],
}

#[derive(Deserialize)]
struct Component {
    svn: u8,
}

/// A status, and the advisories behind it.
#[derive(Clone, Deserialize)]
pub(super) struct Standing {
    #[serde(rename = "tcbStatus")]
    pub status: TcbStatus,
    #[serde(rename = "advisoryIDs", default)]
    pub advisories: BTreeSet<String>,
}

impl Standing {
    /// Folds in the standing of the module or the quoting enclave.
    fn lowered_by(mut self, part: &Self) -> Self {
        self.advisories.extend(part.advisories.iter().cloned());
        let configuration = needs_configuration(self.status) || needs_configuration(part.status);
        self.status = match self.status.max(part.status) {
            TcbStatus::OutOfDate if configuration => TcbStatus::OutOfDateConfigurationNeeded,
            worse => worse,
        };
        self
    }

    /// A guest that was launched under an outdated module keeps its advisories after an update.
    fn since_updated_to(self, current: &Self) -> Self {
        let mut both = self.lowered_by(current);
        if current.status < TcbStatus::TDRelaunchAdvised {
            both.status = match both.status {
                TcbStatus::OutOfDate => TcbStatus::TDRelaunchAdvised,
                TcbStatus::OutOfDateConfigurationNeeded => {
                    TcbStatus::TDRelaunchAdvisedConfigurationNeeded
                }
                other => other,
            };
        }
        both
    }
}

fn needs_configuration(status: TcbStatus) -> bool {
    matches!(
        status,
        TcbStatus::ConfigurationNeeded
            | TcbStatus::ConfigurationAndSWHardeningNeeded
            | TcbStatus::OutOfDateConfigurationNeeded
    )
}

/// Intel lists levels from the newest down, and a machine has the first one that it meets.
fn level_of<'a>(
    what: &str,
    levels: &'a [Level<Version>],
    svn: u16,
) -> Result<&'a Standing, Refusal> {
    let level = levels.iter().find(|level| svn >= level.tcb.isvsvn);
    level.map(|level| &level.standing).ok_or_else(|| {
        let known = listed(levels.iter().map(|level| level.tcb.isvsvn), " or ");
        Refusal::TcbLevel(found(format!("{what} of at least version {known}"), svn))
    })
}

fn masked<const N: usize>(value: [u8; N], mask: Hex<N>) -> Hex<N> {
    Hex(std::array::from_fn(|index| value[index] & mask.0[index]))
}

impl QeIdentity {
    pub fn standing(&self, report: &[u8; 384]) -> Result<&Standing, Refusal> {
        const DEBUG: u8 = 1 << 1;
        let differs = |name: &str, expected: String, seen: String| match expected == seen {
            true => Ok(()),
            false => Err(Refusal::QuotingEnclave(found(format!("{name} {expected}"), seen))),
        };
        let product = u16::from_le_bytes(field(report, 256));
        differs("MRSIGNER", self.mrsigner.to_string(), Hex::<32>(field(report, 128)).to_string())?;
        differs("product", self.isvprodid.to_string(), product.to_string())?;
        let selected = |value| masked(value, self.miscselect_mask).to_string();
        differs("MISCSELECT", selected(self.miscselect.0), selected(field(report, 16)))?;
        let mut mask = self.attributes_mask;
        mask.0[0] |= DEBUG;
        let attributes = |value| masked(value, mask).to_string();
        differs("attributes", attributes(self.attributes.0), attributes(field(report, 48)))?;
        level_of("a quoting enclave", &self.tcb_levels, u16::from_le_bytes(field(report, 258)))
    }
}

impl TcbInfo {
    /// The standing of the platform, its module and its quoting enclave together.
    pub fn standing(&self, quote: &Quote, pck: &Pck, qe: &Standing) -> Result<Standing, Refusal> {
        if (self.fmspc, self.pce_id) != (pck.fmspc, pck.pce_id) {
            return Err(Refusal::Collateral(found(
                format!("TCB info for FMSPC {} and PCE {}", pck.fmspc, pck.pce_id),
                format!("FMSPC {} and PCE {}", self.fmspc, self.pce_id),
            )));
        }
        if self.tcb_type != 0 {
            return Err(Refusal::Version(found("TCB type 0", self.tcb_type)));
        }
        let at = |svn| Ok(self.standing_at(svn, quote, pck)?.lowered_by(qe));
        let launch: Standing = at(&quote.tee_tcb_svn)?;
        match &quote.tee_tcb_svn2 {
            Some(current) => Ok(launch.since_updated_to(&at(current)?)),
            None => Ok(launch),
        }
    }

    fn standing_at(&self, svn: &[u8; 16], quote: &Quote, pck: &Pck) -> Result<Standing, Refusal> {
        let [module_svn, major, ..] = *svn;
        // A module with a major version has levels of its own, in place of the first two components.
        let skipped = if major == 0 { 0 } else { 2 };
        let meets =
            |have: &[u8], need: &[Component]| have.iter().zip(need).all(|(h, n)| *h >= n.svn);
        let level = self.tcb_levels.iter().find(|Level { tcb, .. }| {
            meets(&pck.components, &tcb.sgxtcbcomponents)
                && pck.pce_svn >= tcb.pcesvn
                && meets(&svn[skipped..], &tcb.tdxtcbcomponents[skipped..])
        });
        let platform = level.map(|level| level.standing.clone()).ok_or_else(|| {
            let (sgx, tdx) = (Hex(pck.components), Hex(*svn));
            Refusal::TcbLevel(found(
                format!("one of the {} levels that Intel lists", self.tcb_levels.len()),
                format!("SGX components {sgx}, PCE SVN {} and TEE_TCB_SVN {tdx}", pck.pce_svn),
            ))
        })?;
        if major == 0 {
            return self.tdx_module.matches(quote).map(|()| platform);
        }
        let id = format!("TDX_{major:02X}");
        let modules = &self.tdx_module_identities;
        let module =
            modules.iter().find(|it| it.id.eq_ignore_ascii_case(&id)).ok_or_else(|| {
                Refusal::Module(found(listed(modules.iter().map(|it| &it.id), " or "), &id))
            })?;
        module.matches(quote)?;
        Ok(platform.lowered_by(level_of("a TDX module", &module.tcb_levels, module_svn.into())?))
    }
}

impl Module {
    fn matches(&self, quote: &Quote) -> Result<(), Refusal> {
        // Unlike the enclave's, these attributes must also be clear outside the mask.
        let expected = (self.mrsigner, masked(self.attributes.0, self.attributes_mask));
        let seen = (quote.module_signer, Hex(quote.module_attributes));
        let words = |(signer, attributes)| format!("signer {signer} with attributes {attributes}");
        if seen == expected {
            Ok(())
        } else {
            Err(Refusal::Module(found(words(expected), words(seen))))
        }
    }
}
