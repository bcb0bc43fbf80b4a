//! Checks what the tenant has signed. The operator's config holds nothing that passes here.

use anchorite_protocol::{
    Bearer, CREDENTIAL_HEADER, Credential, Hex, PASS_HEADER, PROOF_HEADER, Pass, Proof, PublicKey,
    Purpose, RootSigned, Signable, bearer, http::API_KEY_HEADER,
};
use hyper::{HeaderMap, header::AUTHORIZATION};

use crate::{CellState, access, attest::Asker, clock::Clock, failure::Failure};

/// Who has signed a connection: a credential's holder, or with `None` the root.
pub type Signer = Option<RootSigned<Credential>>;

fn signed_time(
    headers: &HeaderMap,
    key: &PublicKey,
    purpose: Purpose,
    exporter: &Hex<32>,
) -> Option<u64> {
    headers.get(PROOF_HEADER)?.to_str().ok()?.parse::<Proof>().ok()?.verify(key, purpose, exporter)
}

fn statement<T: Signable>(
    cell: &CellState,
    headers: &HeaderMap,
    name: &str,
) -> Option<RootSigned<T>> {
    RootSigned::open(headers.get(name)?.to_str().ok()?, &cell.start.tenant.public_key)
}

/// Whose budget pays for an attestation.
pub fn asker(cell: &CellState, headers: &HeaderMap, exporter: &Hex<32>) -> Asker {
    let signed_by = |key| signed_time(headers, key, Purpose::Attest, exporter);
    if let Some(pass) = statement::<Pass>(cell, headers, PASS_HEADER) {
        let is_current = !cell.access.any(|list| pass.epoch < list.not_before);
        return if is_current && signed_by(&pass.key).is_some() {
            Asker::Staff
        } else {
            Asker::Stranger
        };
    }
    let time =
        signed_by(&cell.start.tenant.public_key).inspect(|time| cell.clock.root_signed(*time));
    if time.is_some() { Asker::Root } else { Asker::Stranger }
}

/// The root, or the holder of a credential that is in force, must have signed this connection.
pub async fn proof(
    cell: &CellState,
    headers: &HeaderMap,
    exporter: &Hex<32>,
    now: fn(&Clock) -> u64,
) -> Result<Signer, Failure> {
    let signer: Signer = statement(cell, headers, CREDENTIAL_HEADER);
    let key = signer.as_ref().map_or(cell.start.tenant.public_key, |credential| credential.key);
    let Some(time) = signed_time(headers, &key, Purpose::Key, exporter) else {
        let message = "the key routes need the tenant's identity, signed over this connection";
        return Err(Failure::new(401, "invalid_proof", message));
    };
    let Some(credential) = &signer else {
        cell.clock.root_signed(time);
        return Ok(None);
    };
    access::consult_host(cell, Some(credential.list_key)).await;
    still_in_force(cell, &signer)?;
    cell.clock.holder_signed(credential, time);
    if now(&cell.clock) >= credential.expires {
        return Err(refusal("the credential has expired; ask for a new one"));
    }
    Ok(signer)
}

/// To be asked again after any wait, since a list may have come meanwhile.
pub fn still_in_force(cell: &CellState, signer: &Signer) -> Result<(), Failure> {
    match signer {
        Some(it) if cell.access.any(|list| list.revokes_credential(it)) => Err(Failure::revoked()),
        _ => Ok(()),
    }
}

pub async fn token(cell: &CellState, headers: &HeaderMap) -> Result<Bearer, Failure> {
    let plain = || headers.get(API_KEY_HEADER)?.to_str().ok();
    let Some(token) = headers.get(AUTHORIZATION).and_then(bearer).or_else(plain) else {
        return Err(refusal("no API key was given; send `Authorization: Bearer TOKEN`"));
    };
    let tenant = &cell.start.tenant;
    let bearer = Bearer::open(token, &tenant.public_key).map_err(refusal)?;
    let Bearer { grant, credential, .. } = &bearer;
    // The root signed a token for one boot during that boot, and so with its revocations in mind.
    if credential.is_some() || grant.boot.is_none() {
        access::consult_host(cell, credential.as_ref().map(|it| it.list_key)).await;
        cell.access.require_readable()?;
    }
    if cell.access.any(|list| list.revokes(&bearer)) {
        return Err(Failure::revoked());
    }
    match credential {
        Some(credential) => cell.clock.holder_signed(credential, grant.issued),
        None => cell.clock.root_signed(grant.issued),
    }
    grant.check(cell.clock.now(), tenant.terms.isolation, &cell.boot_ca).map_err(refusal)?;
    if !bearer.is_within_its_role() {
        return Err(Failure::forbidden("a member's credential speaks only for its own user"));
    }
    Ok(bearer)
}

fn refusal(message: impl ToString) -> Failure {
    Failure::new(401, "invalid_api_key", message.to_string())
}
