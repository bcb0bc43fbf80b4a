//! The file in which a tenant keeps its secrets, or a credential's holder keeps that.

use std::fmt::Write;

use anchorite_text::{Hex, TextError};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::{
    KvKey, PublicKey, Role, RootSigned, TenantKeys,
    keys::{Delegation, SigningKey},
};

/// Version 1 is written for a root and a KV key that are both in the file.
const NEWEST_VERSION: u32 = 2;

/// A key file, before any key is fetched from where the file says that it is.
#[non_exhaustive]
pub struct KeyFile {
    pub identity: Identity,
    /// `None` only for a member.
    pub kv_key: Option<KvKeySource>,
}

#[non_exhaustive]
pub enum Identity {
    /// The root or a credential. Their KV key is a random one, and not the file's.
    Held(TenantKeys),
    Pkcs11(PublicKey, Pkcs11Key),
}

/// Where a root is kept in a hardware token.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pkcs11Key {
    /// The path of the token's library.
    pub module: String,
    /// The token's label.
    pub token: String,
    /// The key's label.
    pub key: String,
}

#[non_exhaustive]
pub enum KvKeySource {
    Held(KvKey),
    /// A shell command that prints the key.
    Command(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    version: u32,
    public_key: Option<PublicKey>,
    identity: Option<Hex<32>>,
    pkcs11: Option<Pkcs11Key>,
    kv_key: Option<Hex<32>>,
    kv_key_command: Option<String>,
    credential: Option<String>,
    pass: Option<String>,
    pass_key: Option<Hex<32>>,
    access_list: Option<String>,
}

impl KeyFile {
    pub fn new(identity: Identity, kv_key: Option<KvKeySource>) -> Self {
        Self { identity, kv_key }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TextError> {
        let mut fields: Fields = anchorite_text::from_toml(bytes)?;
        anchorite_text::check_version("key files", fields.version, NEWEST_VERSION)?;
        let (kv_key, command) = (fields.kv_key.take(), fields.kv_key_command.take());
        let identity = fields.identity().map_err(TextError::new)?;
        let is_member = matches!(&identity, Identity::Held(keys) if !keys.lends_key());
        let kv_key = match (kv_key, command) {
            (None, None) if is_member => None,
            _ if is_member => return Err(TextError::new("a member's file has no KV key")),
            (Some(key), None) => Some(KvKeySource::Held(KvKey::new(key.0))),
            (None, Some(command)) => Some(KvKeySource::Command(command)),
            (None, None) => return Err(TextError::new("`kv_key` is missing")),
            _ => return Err(TextError::new("give `kv_key` or `kv_key_command`, and not both")),
        };
        Ok(Self { identity, kv_key })
    }

    pub fn public_key(&self) -> PublicKey {
        match &self.identity {
            Identity::Held(keys) => keys.public_key(),
            Identity::Pkcs11(public_key, _) => *public_key,
        }
    }

    /// The text of the file.
    pub fn expose(&self) -> Zeroizing<String> {
        let (public_key, mut text) = (self.public_key(), Zeroizing::new(String::new()));
        text.reserve(4096);
        let mut add =
            |line: std::fmt::Arguments| writeln!(text, "{line}").expect("a string takes any text");
        // A JSON string is also a TOML one, but for this character.
        let quoted =
            |text: &str| serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f");
        let tenant = public_key.tenant_id();
        let held = if let Identity::Held(keys) = &self.identity { Some(keys) } else { None };
        let delegation = held.and_then(|keys| keys.delegation.as_ref());
        if let Some(Delegation { credential, pass, pass_key, .. }) = delegation {
            let (role, id, user) = (credential.role, credential.id(), quoted(&credential.user));
            add(format_args!("# Secret: {role} credential {id} of {user}, in tenant {tenant}."));
            add(format_args!("version = {NEWEST_VERSION}\npublic_key = \"{public_key}\""));
            add(format_args!("credential = \"{}\"\npass = \"{}\"", credential.text(), pass.text()));
            add(format_args!("pass_key = \"{}\"", Hex(*pass_key.expose())));
        } else {
            let is_whole = held.is_some() && matches!(self.kv_key, Some(KvKeySource::Held(_)));
            add(format_args!(
                "# Secret keys of Anchorite tenant {tenant}. Never give this file to the operator.\n\
                 # The operator needs only the public key: {public_key}\nversion = {}",
                if is_whole { 1 } else { NEWEST_VERSION }
            ));
        }
        if let Some(keys) = held {
            add(format_args!("identity = \"{}\"", Hex(*keys.key.expose())));
        }
        match &self.kv_key {
            Some(KvKeySource::Held(key)) => {
                add(format_args!("kv_key = \"{}\"", Hex(*key.expose())))
            }
            Some(KvKeySource::Command(line)) => {
                add(format_args!("kv_key_command = {}", quoted(line)))
            }
            None => {}
        }
        if let Some(list) = delegation.and(held).and_then(TenantKeys::access_list) {
            add(format_args!("access_list = \"{}\"", list.text()));
        }
        if let Identity::Pkcs11(_, Pkcs11Key { module, token, key }) = &self.identity {
            let [module, token, key] = [module, token, key].map(|text| quoted(text));
            add(format_args!("public_key = \"{public_key}\"\n\n[pkcs11]"));
            add(format_args!("module = {module}\ntoken = {token}\nkey = {key}"));
        }
        text
    }
}

impl Fields {
    fn identity(self) -> Result<Identity, &'static str> {
        let key = match (self.identity, self.pkcs11) {
            (Some(seed), None) => SigningKey::new(seed.0),
            (None, Some(place)) if self.credential.is_none() => {
                return Ok(Identity::Pkcs11(
                    self.public_key.ok_or("`public_key` is missing")?,
                    place,
                ));
            }
            (Some(_), Some(_)) => return Err("give `identity` or `[pkcs11]`, and not both"),
            (None, _) => return Err("`identity` is missing"),
        };
        let root = self.public_key.unwrap_or(key.public());
        let delegation = match (self.credential, self.pass, self.pass_key) {
            (None, None, None) if root == key.public() => None,
            (Some(credential), Some(pass), Some(pass_key)) => {
                let pass_key = SigningKey::new(pass_key.0);
                let credential = RootSigned::<crate::Credential>::open(&credential, &root)
                    .filter(|it| it.key == key.public())
                    .ok_or(
                        "`credential` is damaged, or is not for this `public_key` and `identity`",
                    )?;
                let pass = RootSigned::<crate::Pass>::open(&pass, &root)
                    .filter(|it| it.key == pass_key.public())
                    .ok_or("`pass` or `pass_key` is damaged")?;
                Some(Delegation { root, credential, pass, pass_key })
            }
            _ => return Err("`credential`, `pass` or `pass_key` is missing"),
        };
        let list = self.access_list.map(|text| RootSigned::open(&text, &root));
        let list = list.map(|list| list.ok_or("`access_list` is damaged")).transpose()?;
        Ok(Identity::Held(TenantKeys { key, kv_key: KvKey::generate(), delegation, list }))
    }
}

impl TenantKeys {
    /// Reads a key file or a credential that holds all of its keys. [`KeyFile`] reads any.
    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        match KeyFile::parse(bytes)? {
            KeyFile { identity: Identity::Held(keys), kv_key: None } => Ok(keys),
            KeyFile { identity: Identity::Held(keys), kv_key: Some(KvKeySource::Held(key)) } => {
                Ok(keys.with_kv_key(key))
            }
            _ => Err(TextError::new(
                "a key is in a token or comes from a command; use `KeyFile::parse`",
            )),
        }
    }

    /// The text of the key file.
    pub fn expose_file(&self) -> Zeroizing<String> {
        let is_member = self.credential().is_some_and(|it| it.role == Role::Member);
        let kv_key = (!is_member).then(|| KvKeySource::Held(KvKey::new(*self.kv_key.expose())));
        KeyFile::new(Identity::Held(self.rotated()), kv_key).expose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AccessList;

    fn issued(keys: &TenantKeys, role: Role) -> TenantKeys {
        let root = keys.root().unwrap();
        let list = root.sign_list(AccessList::default(), 1).unwrap();
        root.issue("Zoë \"Z\" \\", role, (1, 1), Some(&list)).unwrap()
    }

    #[test]
    fn a_key_file_reads_back() {
        let root = TenantKeys::generate();
        for keys in [&issued(&root, Role::Gateway), &root] {
            let read = TenantKeys::from_file(keys.expose_file().as_bytes()).unwrap();
            assert_eq!(read.public_key(), root.public_key());
            assert_eq!(read.kv_key().expose(), keys.kv_key().expose());
            assert_eq!(read.expose_file(), keys.expose_file());
        }
        assert!(root.expose_file().contains("\nversion = 1\n"));
    }

    #[test]
    fn a_member_s_file_holds_neither_the_root_nor_a_kv_key() {
        let root = TenantKeys::generate();
        let file = issued(&root, Role::Member).expose_file();
        assert!(!file.contains(&Hex(*root.key.expose()).to_string()) && !file.contains("kv_key"));
        let read = TenantKeys::from_file(file.as_bytes()).unwrap();
        assert!(!read.lends_key() && read.access_list().is_some());
    }

    #[test]
    fn keys_that_are_kept_elsewhere_read_back_as_their_places() {
        let public_key = TenantKeys::generate().public_key();
        let place = Pkcs11Key { module: "/a b.so".into(), token: "t\"".into(), key: "k".into() };
        let command = KvKeySource::Command("kms decrypt --in 'a\\b' \"$X\"".into());
        let text = KeyFile::new(Identity::Pkcs11(public_key, place), Some(command)).expose();
        assert_eq!(KeyFile::parse(text.as_bytes()).unwrap().expose(), text);
        assert!(TenantKeys::from_file(text.as_bytes()).is_err());
    }

    #[test]
    fn no_damage_to_a_key_file_puts_a_secret_in_the_error() {
        let (identity, kv_key) = ("a1".repeat(32), "b2".repeat(32));
        let root = format!("version = 1\nidentity = \"{identity}\"\nkv_key = \"{kv_key}\"\n");
        let gateway = issued(&TenantKeys::from_file(root.as_bytes()).unwrap(), Role::Gateway);
        let mut rng = fastrand::Rng::with_seed(3);
        for (file, tries) in [(&root, 5000), (&*gateway.expose_file(), 1000)] {
            let secrets = file.lines().filter_map(|line| line.split_once(" = \"")?.1.get(8..16));
            let secrets: Vec<_> = secrets.collect();
            for _ in 0..tries {
                let mut bytes = file.clone().into_bytes();
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..128);
                if let Err(error) = TenantKeys::from_file(&bytes) {
                    let error = error.to_string();
                    assert!(!secrets.iter().any(|secret| error.contains(secret)), "{error}");
                }
            }
        }
    }
}
