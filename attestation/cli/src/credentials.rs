//! What a tenant makes without an appliance: keys, tokens and model digests.

use std::{
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use anchorite_client::{DEFAULT_USER, TenantKeys};
use anchorite_files::{self as files, Readers};
use anchorite_models::{Check, ModelFiles};
use anchorite_protocol::{Grant, Isolation, Precision, Token};
use anchorite_text::Span;
use anyhow::{Result, ensure};

use crate::{
    connect::{load_keys, user_name},
    say,
};

#[derive(clap::Args)]
pub struct Keygen {
    /// The file to make. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let keys = TenantKeys::generate();
        files::create(&self.out, &keys.expose_file(), Readers::Owner)?;
        say!("public key: {}\ntenant id:  {}", keys.public_key(), keys.tenant_id());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct MakeToken {
    /// The tenant's key file
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Each user has a prompt cache of its own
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
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let (issued, expires) = (now.as_secs(), (now + self.ttl.0).as_secs());
        let mut isolation = self.isolation;
        isolation.sort();
        isolation.dedup();
        let grant = Grant { user: self.user, issued, expires, isolation, boot: None };
        say!("{}", Token::sign(&load_keys(&self.key)?, &grant).expose());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Digest {
    /// A Hugging Face id, with or without @REVISION, or a folder
    #[arg(value_name = "ID_OR_DIR")]
    model: String,
    /// How the appliance stores the weights
    #[arg(long, default_value = "bf16")]
    precision: Precision,
}

impl Digest {
    /// `check` can refuse the model before its weights are fetched.
    pub fn run(self, check: Check) -> Result<()> {
        say!("{}", ModelFiles::find(&self.model, Path::new(""), check)?.digest(self.precision)?);
        Ok(())
    }
}
