//! The `anchorite` command. Exit status: 0 success, 1 refused or failed, 2 usage.

mod bench;
mod demo;
mod doctor;
mod key_disk;
mod launch;
mod serve;
mod status;
mod tenant;

use std::process::ExitCode;

use anchorite_files::note;
use anchorite_host::log;
use anchorite_protocol::{Device, Precision};
use anchorite_tenant::{Passed, run_to_exit};
use anyhow::Result;
use clap::{CommandFactory, Parser};

/// Confidential LLM inference, with a cell for each tenant.
#[derive(Parser)]
#[command(name = "anchorite", version, after_help = "Example:\n  anchorite demo")]
enum Command {
    /// Run the appliance on the simulated platform, with a tour
    #[command(after_help = "Example:\n  anchorite demo --precision q8 --dir demo")]
    Demo(demo::Demo),
    #[command(flatten)]
    ForTenants(anchorite_tenant::Command),
    /// Measure speed as tenants get it: through the proxy, attested, sandboxed and sealing
    #[command(after_help = "Example:\n  anchorite bench --precision q8 --tenants 8")]
    Bench(bench::Bench),
    /// Run the appliance on this machine, without a VM
    #[command(after_help = "Example:\n  anchorite serve --config anchorite.toml")]
    Serve(serve::Serve),
    Launch(launch::Launch),
    KeyDisk(key_disk::KeyDisk),
    Doctor(doctor::Doctor),
    /// Add, suspend or remove tenants and change their quotas, without a restart
    #[command(subcommand, after_help = "Example:\n  anchorite tenant list --config anchorite.toml")]
    Tenant(tenant::TenantCommand),
    /// Show a running appliance's cells, engines, queues and caches
    #[command(after_help = "Example:\n  anchorite status --config anchorite.toml")]
    Status(status::ShowStatus),
}

async fn run(command: Command) -> Result<Passed> {
    match command {
        Command::ForTenants(command) => {
            let check = |files: &[u8]| {
                anchorite_host::check_model(files, Precision::Bf16, Device::Cpu).map(drop)
            };
            return command.run(Command::command, &check).await;
        }
        Command::Doctor(doctor) => return doctor.run(),
        Command::Launch(launch) => launch.run().await?,
        Command::KeyDisk(disk) => disk.run()?,
        Command::Tenant(tenant) => tenant.run().await?,
        Command::Status(status) => status.run().await?,
        Command::Bench(bench) => bench.run().await?,
        Command::Demo(demo) => demo.run().await?,
        Command::Serve(serve) => serve.run().await?,
    }
    Ok(true)
}

fn main() -> ExitCode {
    if let Some(status) = anchorite_enclave::run_role() {
        return status;
    }
    let command = Command::parse();
    let (holds_plaintext, streams) = match &command {
        Command::ForTenants(command) => (command.holds_plaintext(), command.streams()),
        Command::Demo(_) => (true, true),
        Command::Bench(_) => (true, false),
        _ => (false, false),
    };
    if holds_plaintext {
        anchorite_wipe::wipe_freed_memory();
    }
    run_to_exit(run(command), streams, |cause| match log::Format::current() {
        log::Format::Text => note!("error: {cause}"),
        log::Format::Json => log::Code::Fatal.log(cause),
    })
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
