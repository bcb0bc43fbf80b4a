//! The `anchorite` command. Exit status: 0 success, 1 refused or failed, 2 usage.

/// Writes a line to standard output. If its reader has left, as `head` does, the command still does
/// the rest of its work, and its exit status still gives its verdict.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        match writeln!(std::io::stdout(), $($text)*) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
    }};
}

mod audit;
mod bench;
mod chat;
mod connect;
mod credentials;
mod demo;
mod doctor;
mod evidence;
mod image;
mod key;
mod launch;
mod openai;
mod policy;
mod proxy;
mod receipt;
mod serve;
mod signals;
mod statistics;
mod status;
mod table;
mod tenant;
mod usage;

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use anchorite_host::{log, note, one_line};
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Confidential LLM inference, with a cell for each tenant.
#[derive(Parser)]
#[command(name = "anchorite", version, after_help = "Example:\n  anchorite demo")]
enum Command {
    /// Run the appliance on the simulated platform, with a tour
    #[command(after_help = "Example:\n  anchorite demo --precision q8 --dir demo")]
    Demo(demo::Demo),
    /// Make a tenant's key file
    #[command(after_help = "Example:\n  anchorite keygen --out tenant.key")]
    Keygen(credentials::Keygen),
    /// Sign an API key for clients that reach the cell without the proxy
    #[command(after_help = "Example:\n  anchorite token --key tenant.key --user ann --ttl 7d")]
    Token(credentials::MakeToken),
    /// Write a policy
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite policy init --image image --out policy.toml"
    )]
    Policy(PolicyCommand),
    /// Print the digest that an appliance serving this model will claim
    #[command(
        after_help = "Example:\n  anchorite digest HuggingFaceTB/SmolLM2-135M-Instruct --precision q8"
    )]
    Digest(credentials::Digest),
    /// Check what an appliance is, and send it nothing secret
    #[command(
        after_help = "Example:\n  anchorite verify llm.example.com --key tenant.key --policy policy.toml"
    )]
    Verify(evidence::Verify),
    /// Offer a verified appliance to OpenAI clients on this machine
    #[command(
        after_help = "Example:\n  anchorite proxy llm.example.com --key tenant.key --policy policy.toml"
    )]
    Proxy(proxy::RunProxy),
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
    /// Measure speed as tenants get it: through the proxy, attested, sandboxed and sealing
    #[command(after_help = "Example:\n  anchorite bench --precision q8 --tenants 8")]
    Bench(bench::Bench),
    /// Run the appliance on this machine, without a VM
    #[command(after_help = "Example:\n  anchorite serve --config anchorite.toml")]
    Serve(serve::Serve),
    Launch(launch::Launch),
    Doctor(doctor::Doctor),
    #[command(subcommand)]
    Image(image::ImageCommand),
    #[command(subcommand)]
    Receipt(receipt::ReceiptCommand),
    /// Add, suspend or remove tenants and change their quotas, without a restart
    #[command(subcommand, after_help = "Example:\n  anchorite tenant list --config anchorite.toml")]
    Tenant(tenant::TenantCommand),
    /// Show a running appliance's cells, engines, queues and caches
    #[command(after_help = "Example:\n  anchorite status --config anchorite.toml")]
    Status(status::ShowStatus),
    /// Verify the signed totals that tenants are billed by
    #[command(
        subcommand,
        after_help = "Example:\n  anchorite usage check usage.jsonl --policy policy.toml"
    )]
    Usage(usage::UsageCommand),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(anchorite completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
enum PolicyCommand {
    /// Write a strict, commented policy
    #[command(
        after_help = "Example:\n  anchorite policy init --model-digest HEX --out policy.toml"
    )]
    Init(policy::PolicyInit),
}

#[derive(Subcommand)]
enum EvidenceCommand {
    /// Check a folder of evidence, offline
    #[command(after_help = "Example:\n  anchorite evidence check saved --at 2026-01-31T12:00:00Z")]
    Check(evidence::Check),
}

/// Whether the verdict that a command printed was good.
type Passed = bool;

async fn run(command: Command) -> Result<Passed> {
    match command {
        Command::Verify(verify) => return verify.run().await,
        Command::Evidence(EvidenceCommand::Check(check)) => return check.run(),
        Command::Audit(audit) => return audit.run().await,
        Command::Doctor(doctor) => return doctor.run(),
        Command::Receipt(receipt) => return receipt.run(),
        Command::Image(image) => image.run()?,
        Command::Launch(launch) => launch.run().await?,
        Command::Usage(usage::UsageCommand::Check(check)) => return check.run(),
        Command::Tenant(tenant) => tenant.run().await?,
        Command::Status(status) => status.run().await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "anchorite", &mut script);
            say!("{}", String::from_utf8_lossy(&script).trim_end());
        }
        Command::Bench(bench) => bench.run().await?,
        Command::Demo(demo) => demo.run().await?,
        Command::Keygen(keygen) => keygen.run()?,
        Command::Token(token) => token.run()?,
        Command::Policy(PolicyCommand::Init(init)) => init.run()?,
        Command::Digest(digest) => digest.run()?,
        Command::Proxy(proxy) => proxy.run().await?,
        Command::Chat(chat) => chat.run().await?,
        Command::Key(key) => key.run().await?,
        Command::Serve(serve) => serve.run().await?,
    }
    Ok(true)
}

/// Whether an answer was being streamed to a reader that has left. A connection can break in the same
/// way, so standard output itself is asked.
fn reader_has_left(error: &anyhow::Error) -> bool {
    let broken = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    error.downcast_ref().is_some_and(broken)
        && writeln!(io::stdout()).is_err_and(|error| broken(&error))
}

fn main() -> ExitCode {
    if let Some(status) = anchorite_enclave::run_role() {
        return status;
    }
    let command = Command::parse();
    // These hold a tenant's plaintext for as long as they run. The others hold only ciphertext, or end.
    if matches!(command, Command::Proxy(_) | Command::Demo(_) | Command::Bench(_)) {
        anchorite_sys::wipe_freed_memory();
    }
    let streams = matches!(command, Command::Chat(_) | Command::Demo(_));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) if streams && reader_has_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            match log::Format::current() {
                log::Format::Text => note!("error: {}", one_line(&error)),
                log::Format::Json => log::Code::Fatal.log(one_line(&error)),
            }
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each example must be a command line that this program takes, placeholders aside.
    #[test]
    fn every_help_has_an_example_that_parses() {
        let mut commands = vec![Command::command()];
        while let Some(command) = commands.pop() {
            commands.extend(command.get_subcommands().cloned());
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Example"), "`{}` has no example", command.get_name());
            for example in
                help.replace("\\\n", " ").lines().filter(|line| line.starts_with("  anchorite "))
            {
                let words = example
                    .split_whitespace()
                    .take_while(|word| !["|", ">", "#", "&&"].contains(word));
                let refusal = Command::try_parse_from(words).err().map(|error| error.kind());
                let placeholder = Some(clap::error::ErrorKind::ValueValidation);
                assert!(refusal.is_none() || refusal == placeholder, "{example}: {refusal:?}");
            }
        }
    }
}
