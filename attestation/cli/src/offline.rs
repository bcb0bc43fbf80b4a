//! What a tenant makes without an appliance: keys, tokens and model digests.

use std::path::{Path, PathBuf};

use anchorite_client::{DEFAULT_USER, TenantKeys};
use anchorite_files::{self as files, Readers, note};
use anchorite_models::{Check, ModelFiles, Switches};
use anchorite_protocol::{
    Grant, Identity, Isolation, KeyFile, KvKey, KvKeySource, Pkcs11Key, Precision, Role, Token,
};
use anchorite_text::Span;
use anyhow::{Result, ensure};

use crate::{
    connect::{user_for, user_name},
    keys::{self, pkcs11, saved_list},
    say,
};

#[derive(clap::Args)]
pub struct Keygen {
    /// The file to make. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Keep the root in a PKCS#11 token, through this library. The PIN is read from ANCHORITE_PKCS11_PIN
    #[arg(long, value_name = "PATH", requires = "pkcs11_token")]
    pkcs11_module: Option<String>,
    /// The token's label
    #[arg(long, value_name = "LABEL", requires = "pkcs11_module")]
    pkcs11_token: Option<String>,
    /// The label of its Ed25519 key, which is made if there is none
    #[arg(long, value_name = "LABEL", default_value = "anchorite", requires = "pkcs11_module")]
    pkcs11_key: String,
    /// Keep no KV key, and run this shell command for it: 32 bytes, in hexadecimal or base64
    #[arg(long, value_name = "COMMAND")]
    kv_key_command: Option<String>,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let identity = match self.pkcs11_module.zip(self.pkcs11_token) {
            Some((module, token)) => {
                ensure!(
                    !self.out.exists(),
                    "{} already exists, and is left as it is",
                    self.out.display()
                );
                let place = Pkcs11Key { module, token, key: self.pkcs11_key };
                Identity::Pkcs11(pkcs11::find_or_generate(&place)?, place)
            }
            None => Identity::Held(TenantKeys::generate()),
        };
        let kv_key =
            self.kv_key_command.map_or(KvKeySource::Held(KvKey::generate()), KvKeySource::Command);
        let file = KeyFile::new(identity, Some(kv_key));
        files::create(&self.out, &file.expose(), Readers::Owner)?;
        say!("public key: {}\ntenant id:  {}", file.public_key(), file.public_key().tenant_id());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct MakeToken {
    /// The tenant's key file, or a credential
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Each user has a prompt cache of its own. A member is always itself
    #[arg(long, value_name = "NAME", default_value = DEFAULT_USER, value_parser = user_name)]
    user: String,
    /// How long the token is good for
    #[arg(long, default_value = "30d")]
    ttl: Span,
    /// The isolation levels at which it is good
    #[arg(long, value_name = "LEVELS", value_delimiter = ',', default_values_t = Isolation::UNSHARED)]
    isolation: Vec<Isolation>,
}

impl MakeToken {
    pub fn run(self) -> Result<()> {
        ensure!(self.ttl.0.as_secs() > 0, "--ttl must be at least 1s");
        let (now, seconds) = (keys::unix_now(), self.ttl.0.as_secs());
        let signer = match keys::read(&self.key)?.identity {
            held @ Identity::Held(_) => keys::signing_keys(&self.key, held)?,
            // The token carries a credential of its own, whose key is then dropped.
            other => {
                let root = keys::root(&other)?;
                let list = saved_list::read(&self.key, &root.public_key())?;
                root.issue(&self.user, Role::Member, (now, seconds), list.as_ref())?
            }
        };
        let (user, expires) = (user_for(&signer, &self.user)?, now.saturating_add(seconds));
        if let Some(credential) = signer.credential() {
            ensure!(now < credential.expires, "the credential has expired; ask for a new one");
            if credential.expires < expires {
                note!("warning: the token ends with its credential, before its --ttl");
            }
        }
        // A revocation reaches to the end of its second.
        let issued = now.max(signer.access_list().map_or(0, |list| list.not_before_for(&user)));
        let mut isolation = self.isolation;
        isolation.sort();
        isolation.dedup();
        let grant = Grant { user, issued, expires, isolation, boot: None };
        say!("{}", Token::sign(&signer, &grant).expose());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Digest {
    /// A Hugging Face id, with or without @REVISION, or the folder of a model or an adapter
    #[arg(value_name = "ID_OR_DIR")]
    model: String,
    /// How the appliance stores the weights
    #[arg(long, default_value = "bf16")]
    precision: Precision,
    /// As the appliance's `sampling_defaults`, which the digest covers
    #[arg(long)]
    sampling_defaults: bool,
    /// As the appliance's `bf16_inputs`, which the digest covers
    #[arg(long)]
    bf16_inputs: bool,
}

impl Digest {
    /// `check` can refuse the model before its weights are fetched.
    pub fn run(self, check: Check) -> Result<()> {
        ensure!(
            !self.bf16_inputs || self.precision == Precision::Bf16,
            "bf16_inputs is only for a chat model in the precision bf16"
        );
        let folder = Path::new(&self.model);
        if folder.join("adapter_config.json").exists() && !folder.join("config.json").exists() {
            say!("{}", anchorite_client::Adapter::open(folder)?.digest());
            return Ok(());
        }
        let switches =
            Switches { sampling_defaults: self.sampling_defaults, bf16_inputs: self.bf16_inputs };
        say!(
            "{}",
            ModelFiles::find(&self.model, Path::new(""), switches, check)?
                .digest(self.precision)?
        );
        Ok(())
    }
}
