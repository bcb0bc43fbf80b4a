//! The routes on which a tenant manages its users.

use anchorite_protocol::{
    ACCESS_PATH, AccessExchange, AccessList, PADDED_LIST_BYTES, Purpose, RootSigned, TenantKeys,
    usage::{ByUser, USERS_PATH},
};
use bytes::Bytes;
use hyper::Method;

use crate::{Attested, Error, padding::padded_body};

/// How an exchange of access lists has left a cell.
#[non_exhaustive]
pub struct Exchanged {
    /// Of the cell's list, or 0.
    pub number: u64,
    /// The cell's list, if it is newer than the one that was offered.
    pub newer: Option<RootSigned<AccessList>>,
    /// Whether the host says that it has stored the list for later boots.
    pub stored: bool,
}

impl Attested {
    /// Gives the cell this list if its own is older, and otherwise takes the cell's. Do it before a
    /// key or a prompt is sent, since the host may have kept a revocation from the cell.
    pub async fn exchange_access_list(
        &mut self,
        keys: &TenantKeys,
        list: Option<&RootSigned<AccessList>>,
    ) -> Result<Exchanged, Error> {
        let number = list.map_or(0, |list| list.number);
        let mut theirs = self.offer(keys, number, None).await?;
        if theirs.number < number {
            theirs = self.offer(keys, number, list).await?;
        }
        let open = |text: String| RootSigned::open(&text, &keys.public_key());
        let newer = theirs.list.map(|text| open(text).ok_or(Error::Malformed("an access list")));
        Ok(Exchanged { number: theirs.number, newer: newer.transpose()?, stored: theirs.stored })
    }

    async fn offer(
        &mut self,
        keys: &TenantKeys,
        number: u64,
        list: Option<&RootSigned<AccessList>>,
    ) -> Result<AccessExchange, Error> {
        let list = list.map(|list| list.text().into());
        let ours = AccessExchange { number, list, list_key: Some(keys.list_key()), stored: false };
        let mut body = serde_json::json!(ours).to_string().into_bytes();
        if ours.list.is_some() {
            body.resize(PADDED_LIST_BYTES, b' ');
        }
        let answer =
            self.wire.signed(keys, Purpose::Key, Method::POST, ACCESS_PATH, padded_body(&body));
        serde_json::from_slice(&answer.await?).or(Err(Error::Malformed("an access list")))
    }

    /// What each user has used in this boot. A member sees only its own.
    pub async fn usage_by_user(&mut self, keys: &TenantKeys) -> Result<ByUser, Error> {
        let answer = self.wire.signed(keys, Purpose::Key, Method::GET, USERS_PATH, Bytes::new());
        serde_json::from_slice(&answer.await?).or(Err(Error::Malformed("a list of usage")))
    }
}
