//! The list of commands.

use anyhow::Result;
use clap::Subcommand;

use crate::{
    Passed, audit, chat, credential, evidence, image, key, offline, policy, proxy, receipt, say,
    usage,
};

#[derive(Subcommand)]
pub enum Command {
    /// Make a tenant's key file
    #[command(after_help = "Example:\n  anchorite keygen --out tenant.key")]
    Keygen(offline::Keygen),
    #[command(subcommand)]
    Credential(credential::CredentialCommand),
    /// Sign an API key for one user, to use with a gateway or with the cell itself
    #[command(after_help = "Example:\n  anchorite token --key tenant.key --user ann --ttl 7d")]
    Token(offline::MakeToken),
    /// Write a policy
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite policy init --image image --out policy.toml"
    )]
    Policy(PolicyCommand),
    /// Print the digest that an appliance serving this model will claim, or that of an adapter
    #[command(
        after_help = "Example:\n  anchorite digest HuggingFaceTB/SmolLM2-135M-Instruct --precision q8"
    )]
    Digest(offline::Digest),
    /// Check what an appliance is, and send it nothing secret
    #[command(
        after_help = "Example:\n  anchorite verify llm.example.com --key tenant.key --policy policy.toml"
    )]
    Verify(evidence::Verify),
    /// Offer a verified appliance to OpenAI clients, on this machine or as a shared gateway
    #[command(
        after_help = "Example:\n  anchorite proxy llm.example.com --key tenant.key --policy policy.toml"
    )]
    Proxy(Box<proxy::RunProxy>),
    /// Talk to the model, one message to a line
    #[command(
        after_help = "Example:\n  anchorite chat llm.example.com --key tenant.key --policy policy.toml"
    )]
    Chat(chat::Chat),
    /// Show, wipe or replace the KV key
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite key status llm.example.com --key tenant.key --policy policy.toml"
    )]
    Key(key::KeyCommand),
    /// Judge saved evidence
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite evidence check saved --policy policy.toml"
    )]
    Evidence(EvidenceCommand),
    /// Test whether two tenants of an OpenAI-compatible server can observe or stall each other
    #[command(
        after_help = "Example:\n  anchorite audit --target http://127.0.0.1:8080/v1,KEY_A --target http://127.0.0.1:8081/v1,KEY_B"
    )]
    Audit(audit::Audit),
    #[command(subcommand)]
    Image(image::ImageCommand),
    #[command(subcommand)]
    Receipt(receipt::ReceiptCommand),
    /// Verify the signed totals that tenants are billed by, or show usage by user
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite usage check usage.jsonl --policy policy.toml"
    )]
    Usage(usage::UsageCommand),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(anchorite completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Write a strict, commented policy
    #[command(
        after_help = "Example:\n  anchorite policy init --model-digest HEX --out policy.toml"
    )]
    Init(policy::PolicyInit),
}

#[derive(Subcommand)]
pub enum EvidenceCommand {
    /// Check a folder of evidence, offline
    #[command(after_help = "Example:\n  anchorite evidence check saved --at 2026-01-31T12:00:00Z")]
    Check(evidence::Check),
}

impl Command {
    /// `program` describes the whole command line, of which these commands may be only a part.
    /// `check_model` is the appliance's loader, in a program that has one.
    pub async fn run(
        self,
        program: fn() -> clap::Command,
        check_model: anchorite_models::Check<'_>,
    ) -> Result<Passed> {
        match self {
            Self::Verify(verify) => return verify.run().await,
            Self::Evidence(EvidenceCommand::Check(check)) => return check.run(),
            Self::Audit(audit) => return audit.run().await,
            Self::Receipt(receipt) => return receipt.run(),
            Self::Usage(usage::UsageCommand::Check(check)) => return check.run(),
            Self::Usage(usage::UsageCommand::Users(users)) => users.run().await?,
            Self::Credential(credential) => credential.run().await?,
            Self::Image(image) => image.run()?,
            Self::Keygen(keygen) => keygen.run()?,
            Self::Token(token) => token.run()?,
            Self::Policy(PolicyCommand::Init(init)) => init.run()?,
            Self::Digest(digest) => digest.run(check_model)?,
            Self::Proxy(proxy) => proxy.run().await?,
            Self::Chat(chat) => chat.run().await?,
            Self::Key(key) => key.run().await?,
            Self::Completions { shell } => {
                let (mut program, mut script) = (program(), Vec::new());
                let name = program.get_name().to_owned();
                clap_complete::generate(shell, &mut program, name, &mut script);
                say!("{}", String::from_utf8_lossy(&script).trim_end());
            }
        }
        Ok(true)
    }

    /// Whether it holds plaintext for as long as it runs, and so must wipe the memory that it frees.
    pub fn holds_plaintext(&self) -> bool {
        matches!(self, Self::Proxy(_))
    }

    /// Whether it streams an answer to standard output.
    pub fn streams(&self) -> bool {
        matches!(self, Self::Chat(_))
    }
}
