//! Issues credentials and access lists. The guest links none of this.

use std::collections::BTreeMap;

use anchorite_text::Hex;
use data_encoding::BASE64URL_NOPAD;
use zeroize::Zeroizing;

use crate::{
    AccessList, Credential, KvKey, MAX_USER_BYTES, Pass, PublicKey, Role, RootSigned, Signable,
    TenantKeys, framed,
    keys::{Delegation, SigningKey, list_key_message},
    sha256, signed,
};

type Sign = dyn Fn(&[u8]) -> Result<[u8; 64], String>;

/// A tenant's identity, wherever its key is kept.
pub struct Root {
    public_key: PublicKey,
    sign: Box<Sign>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RootError {
    #[error("the root could not sign: {0}")]
    Signer(String),
    #[error("the key that signed is not this tenant's root")]
    WrongKey,
    #[error("a credential's user has 1 to {MAX_USER_BYTES} bytes, and no control character")]
    User,
    #[error("the access list is full; revoking all that was issued before a time makes room")]
    Full,
}

impl TenantKeys {
    /// `None` for a credential.
    pub fn root(&self) -> Option<Root> {
        let key = self.delegation.is_none().then(|| self.key.clone())?;
        Some(Root::new(key.public(), move |message| Ok(key.sign(message))))
    }
}

impl Root {
    /// `sign` makes Ed25519 signatures as RFC 8032 does, the same each time: secrets that all
    /// credentials share are derived from them.
    pub fn new(
        public_key: PublicKey,
        sign: impl Fn(&[u8]) -> Result<[u8; 64], String> + 'static,
    ) -> Self {
        Self { public_key, sign: Box::new(sign) }
    }

    pub fn public_key(&self) -> PublicKey {
        self.public_key
    }

    /// New keys for a user, good from `now` for so many seconds. They carry `list`, the latest one.
    /// Their KV key is a random one, until [`TenantKeys::with_kv_key`] gives a gateway the tenant's.
    pub fn issue(
        &self,
        user: &str,
        role: Role,
        (now, seconds): (u64, u64),
        list: Option<&RootSigned<AccessList>>,
    ) -> Result<TenantKeys, RootError> {
        if !(1..=MAX_USER_BYTES).contains(&user.len()) || user.contains(char::is_control) {
            return Err(RootError::User);
        }
        let (key, epoch) = (SigningKey::generate(), list.map_or(0, |list| list.not_before));
        let credential = self.sign_statement(&Credential {
            key: key.public(),
            user: user.into(),
            role,
            // A revocation reaches to the end of its second.
            issued: now.max(list.map_or(0, |list| list.not_before_for(user))),
            expires: now.saturating_add(seconds),
            list_key: self.derive(&list_key_message())?,
        })?;
        let seed = self.derive(&framed("anchorite pass key v1", &[&epoch.to_be_bytes()]))?;
        let pass_key = SigningKey::new(seed.0);
        let pass = self.sign_statement(&Pass { key: pass_key.public(), epoch })?;
        let delegation = Some(Delegation { root: self.public_key, credential, pass, pass_key });
        Ok(TenantKeys { key, kv_key: KvKey::generate(), delegation, list: list.cloned() })
    }

    /// Signs a list as the one that follows its present number, without the entries that
    /// `not_before` has made needless.
    pub fn sign_list(
        &self,
        mut list: AccessList,
        now: u64,
    ) -> Result<RootSigned<AccessList>, RootError> {
        (list.number, list.issued) = (list.number.saturating_add(1), now);
        list.users.retain(|_, time| *time > list.not_before);
        list.credentials.retain(|_, time| *time > list.not_before);
        self.sign_statement(&list)
    }

    fn sign_statement<T: Signable>(&self, statement: &T) -> Result<RootSigned<T>, RootError> {
        let payload = serde_json::to_vec(statement).expect("a statement is plain data");
        let signature = self.sign_checked(&signed::message::<T>(&payload))?;
        let text = [&payload[..], &signature].map(|part| BASE64URL_NOPAD.encode(part)).join(".");
        RootSigned::open(&text, &self.public_key).ok_or(RootError::Full)
    }

    fn derive(&self, message: &[u8]) -> Result<Hex<32>, RootError> {
        Ok(sha256(&*Zeroizing::new(self.sign_checked(message)?)))
    }

    fn sign_checked(&self, message: &[u8]) -> Result<[u8; 64], RootError> {
        let signature = (self.sign)(message).map_err(RootError::Signer)?;
        self.public_key.signed(message, &signature).then_some(signature).ok_or(RootError::WrongKey)
    }
}

impl AccessList {
    /// Whether this revokes all that `other` does. Of two lists that were signed apart, neither may.
    pub fn covers(&self, other: &Self) -> bool {
        let holds = |ours: &BTreeMap<_, u64>, theirs: &BTreeMap<_, u64>| {
            let own = |id| ours.get(id).map_or(self.not_before, |own| self.not_before.max(*own));
            theirs.iter().all(|(id, time)| own(id) >= *time)
        };
        self.not_before >= other.not_before
            && holds(&self.users, &other.users)
            && holds(&self.credentials, &other.credentials)
    }

    /// Takes in another list, as when two people have each revoked something. Every revocation of
    /// both is kept, and the quotas of the later.
    pub fn merge(&mut self, other: &Self) {
        if (other.number, other.issued) > (self.number, self.issued) {
            (self.number, self.issued) = (other.number, other.issued);
            (self.default_quota, self.quotas) = (other.default_quota, other.quotas.clone());
        }
        self.not_before = self.not_before.max(other.not_before);
        for (ours, theirs) in
            [(&mut self.users, &other.users), (&mut self.credentials, &other.credentials)]
        {
            for (&id, &time) in theirs {
                ours.entry(id).and_modify(|own| *own = time.max(*own)).or_insert(time);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bearer, Grant, Token, TokenError, user_id};

    fn bearer(keys: &TenantKeys, user: &str, issued: u64) -> Result<Bearer, TokenError> {
        let grant =
            Grant { user: user.into(), issued, expires: 999, isolation: vec![], boot: None };
        Bearer::open(Token::sign(keys, &grant).expose(), &keys.public_key())
    }

    fn root() -> (TenantKeys, Root) {
        let keys = TenantKeys::generate();
        let root = keys.root().unwrap();
        (keys, root)
    }

    #[test]
    fn a_credential_keeps_the_tenant_s_id_and_bounds_its_tokens() {
        let (keys, root) = root();
        let ann = root.issue("ann", Role::Member, (10, 5), None).unwrap();
        assert_eq!(ann.tenant_id(), keys.tenant_id());
        assert_eq!(ann.list_key(), keys.list_key());
        assert!(ann.root().is_none());
        assert_eq!(bearer(&ann, "ann", 11).unwrap().grant.expires, 15);
        assert!(!bearer(&ann, "bob", 11).unwrap().is_within_its_role());
        let gateway = root.issue("gate", Role::Gateway, (10, 5), None).unwrap();
        assert!(bearer(&gateway, "bob", 11).unwrap().is_within_its_role());
        for user in ["", "a\nb", &"x".repeat(257)] {
            assert_eq!(root.issue(user, Role::Member, (0, 1), None).err(), Some(RootError::User));
        }
    }

    #[test]
    fn the_longest_names_fit_a_token() {
        let gateway = root().1.issue(&"\"".repeat(256), Role::Gateway, (u64::MAX, 0), None);
        assert!(bearer(&gateway.unwrap(), &"\0".repeat(256), u64::MAX).is_ok());
    }

    #[test]
    fn each_kind_of_revocation_ends_only_what_it_names() {
        let (keys, root) = root();
        let issue = |user, role, now| root.issue(user, role, (now, 900), None).unwrap();
        let (ann, later_ann) = (issue("ann", Role::Member, 10), issue("ann", Role::Member, 20));
        let gateway = issue("gate", Role::Gateway, 12);
        let bearers = [
            // A member gains nothing by a later date.
            bearer(&ann, "ann", 500),
            bearer(&later_ann, "ann", 0),
            bearer(&keys, "ann", 19),
            bearer(&gateway, "ann", 19),
            bearer(&gateway, "bob", 19),
            bearer(&keys, "bob", 11),
        ];
        let revoked = |change: &dyn Fn(&mut AccessList)| {
            let mut list = AccessList::default();
            change(&mut list);
            bearers.each_ref().map(|bearer| u8::from(list.revokes(bearer.as_ref().unwrap())))
        };
        let id = gateway.credential().unwrap().id();
        assert_eq!(revoked(&|_| ()), [0; 6]);
        assert_eq!(revoked(&|it| it.users.extend([(user_id("ann"), 20)])), [1, 0, 1, 1, 0, 0]);
        assert_eq!(revoked(&|it| it.users.extend([(user_id("gate"), 20)])), [0, 0, 0, 1, 1, 0]);
        assert_eq!(revoked(&|it| it.credentials.extend([(id, 1)])), [0, 0, 0, 1, 1, 0]);
        assert_eq!(revoked(&|it| it.not_before = 12), [1, 0, 0, 0, 0, 1]);
    }

    #[test]
    fn merging_loses_no_revocation_and_a_full_list_says_how_to_make_room() {
        let (root, mut list) = (root().1, AccessList::default());
        for number in 0..4000 {
            let users = [(user_id(&number.to_string()), 1 << 31)].into();
            list.merge(&AccessList { number: number % 7, users, ..AccessList::default() });
        }
        let signed = root.sign_list(list.clone(), 1).unwrap();
        assert_eq!((signed.number, signed.users.len()), (7, 4000));
        list.credentials = list.users.clone();
        assert_eq!(root.sign_list(list.clone(), 1).err(), Some(RootError::Full));
        assert!(list.covers(&signed) && !signed.covers(&list));
        list.not_before = 1 << 31;
        let pruned = root.sign_list(list, 1).unwrap();
        assert!(pruned.users.is_empty() && pruned.covers(&signed) && !signed.covers(&pruned));
    }

    #[test]
    fn no_changed_statement_or_token_opens_nor_one_of_another_kind_or_root() {
        let (keys, root) = root();
        let (key, mut rng) = (keys.public_key(), fastrand::Rng::with_seed(18));
        let ann = root.issue("ann", Role::Member, (10, 5), None).unwrap();
        let grant = bearer(&ann, "ann", 11).unwrap().grant;
        let token = Token::sign(&ann, &grant);
        for at in 0..token.expose().len() {
            let mut bytes = token.expose().as_bytes().to_vec();
            bytes[at] ^= rng.u8(1..128);
            assert!(Bearer::open(&String::from_utf8_lossy(&bytes), &key).is_err());
            assert!(Bearer::open(&token.expose()[..at], &key).is_err());
        }
        let list = root.sign_list(AccessList::default(), 1).unwrap();
        assert!(RootSigned::<AccessList>::open(list.text(), &key).is_some());
        assert!(RootSigned::<Pass>::open(list.text(), &key).is_none());

        // A member that signs as if it were the root.
        let member_key = ann.key.clone();
        let own = Root::new(member_key.public(), move |message| Ok(member_key.sign(message)));
        let forged = own.issue("bob", Role::Gateway, (10, 5), None).unwrap();
        let forged = Bearer::open(Token::sign(&forged, &grant).expose(), &key);
        assert_eq!(forged.err(), Some(TokenError::WrongSigner));
        let forged = own.sign_list(AccessList::default(), 1).unwrap();
        assert!(RootSigned::<AccessList>::open(forged.text(), &key).is_none());
    }
}
