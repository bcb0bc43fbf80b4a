//! What the root does for an organisation: it issues credentials, and keeps the access list.

mod access;

use std::path::{Path, PathBuf};

use anchorite_files::{self as files, Readers};
use anchorite_protocol::{Credential, Identity, KeyFile, Role};
use anchorite_text::Span;
use anchorite_verify::Time;
use anyhow::{Context, Result, bail, ensure};

use crate::{
    connect::{Target, user_name},
    keys::{self, saved_list},
    say,
};

#[derive(clap::Subcommand)]
#[command(
    about = "Issue and revoke the credentials of staff and gateways",
    after_help = "Example:\n  anchorite credential issue --key tenant.key --user ann --out ann.key"
)]
pub enum CredentialCommand {
    /// Write a credential with a key of its own, signed by the root. It needs no network
    #[command(
        after_help = "Example:\n  anchorite credential issue --key tenant.key --user ann --out ann.key --ttl 90d"
    )]
    Issue(Issue),
    /// Print a credential's user, role, id and dates
    #[command(after_help = "Example:\n  anchorite credential show ann.key")]
    Show { file: PathBuf },
    /// End credentials and tokens, in every replica
    #[command(
        after_help = "Example:\n  anchorite credential revoke llm.example.com --key tenant.key --policy policy.toml --user ann"
    )]
    Revoke(access::Revoke),
    /// Set what each user, or one user, may take of a replica
    #[command(
        after_help = "Example:\n  anchorite credential quota llm.example.com --key tenant.key --policy policy.toml \\\n    \
                      --requests-per-minute 60 --tokens-per-minute 50000"
    )]
    Quota(access::Quota),
    /// Give every replica the newest access list: a replica's, or the one beside --key
    #[command(
        after_help = "Example:\n  anchorite credential sync llm.example.com --key gateway.key --policy policy.toml"
    )]
    Sync(Target),
}

#[derive(clap::Args)]
pub struct Issue {
    /// The tenant's root key file
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The member, or a name for the gateway
    #[arg(long, value_name = "NAME", value_parser = user_name)]
    user: String,
    /// The file to make. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// How long the credential is good for
    #[arg(long, value_name = "T", default_value = "30d")]
    ttl: Span,
    /// A member asks as its user. A gateway also lends the KV key, and speaks for any user
    #[arg(long, value_name = "member|gateway", default_value = "member")]
    role: Role,
}

impl CredentialCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Issue(issue) => issue.run(),
            Self::Show { file } => show(&file),
            Self::Revoke(revoke) => revoke.run().await,
            Self::Quota(quota) => quota.run().await,
            Self::Sync(target) => access::sync(&target).await,
        }
    }
}

impl Issue {
    fn run(self) -> Result<()> {
        ensure!(self.ttl.0.as_secs() > 0, "--ttl must be at least 1s");
        let file = keys::read(&self.key)?;
        let root = keys::root(&file.identity)?;
        let list = saved_list::read(&self.key, &root.public_key())?;
        let life = (keys::unix_now(), self.ttl.0.as_secs());
        let issued = root.issue(&self.user, self.role, life, list.as_ref())?;
        let description = describe(issued.credential().expect("it was just issued"));
        let kv_key = file.kv_key.filter(|_| issued.lends_key());
        files::create(
            &self.out,
            &KeyFile::new(Identity::Held(issued), kv_key).expose(),
            Readers::Owner,
        )?;
        say!("{description}");
        Ok(())
    }
}

fn show(path: &Path) -> Result<()> {
    let not_one = || format!("{} is a root's key file, and not a credential", path.display());
    let Identity::Held(keys) = keys::read(path)?.identity else { bail!(not_one()) };
    say!(
        "{}\ntenant id:  {}",
        describe(keys.credential().with_context(not_one)?),
        keys.tenant_id()
    );
    Ok(())
}

fn describe(credential: &Credential) -> String {
    let Credential { user, role, issued, expires, .. } = credential;
    let [issued, expires] =
        [issued, expires].map(|&time| Time(time.try_into().unwrap_or(i64::MAX)));
    let id = credential.id();
    format!(
        "credential: {id}\nuser:       {user}\nrole:       {role}\nissued:     {issued}\nexpires:    {expires}"
    )
}
