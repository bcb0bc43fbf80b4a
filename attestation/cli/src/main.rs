//! The tenant's commands as a program of their own.

use std::process::ExitCode;

use anchorite_files::note;
use anchorite_tenant::{Command, run_to_exit};
use anchorite_wipe::WipingAllocator;
use clap::{FromArgMatches, Subcommand};

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator;

const NAME: &str = "anchorite-tenant";

fn program() -> clap::Command {
    let program = Command::augment_subcommands(clap::Command::new(NAME))
        .about("Verify an Anchorite appliance, and use it.")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .after_help("Example:\n  anchorite keygen --out tenant.key");
    with_own_name(program)
}

/// The examples in the help are written for `anchorite`.
fn with_own_name(command: clap::Command) -> clap::Command {
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    command
        .after_help(examples.replace("anchorite ", &format!("{NAME} ")))
        .mut_subcommands(with_own_name)
}

fn main() -> ExitCode {
    let command =
        Command::from_arg_matches(&program().get_matches()).unwrap_or_else(|error| error.exit());
    if command.holds_plaintext() {
        anchorite_wipe::wipe_freed_memory();
    }
    let streams = command.streams();
    run_to_exit(command.run(program, &|_| Ok(())), streams, |cause| note!("error: {cause}"))
}
