//! A tenant's commands. They are the `anchorite-tenant` program, and a part of `anchorite`.
//!
//! Nothing here links the appliance or its sandbox. Exit status: 0 success, 1 refused or failed,
//! 2 usage.

pub mod audit;
pub mod chat;
mod command;
pub mod connect;
mod credential;
pub mod evidence;
mod gaps;
mod image;
mod key;
pub mod keys;
mod offline;
pub mod openai;
mod policy;
pub mod proxy;
pub mod receipt;
pub mod signals;
mod stamp;
pub mod statistics;
pub mod table;
pub mod usage;

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use anchorite_files::one_line;
use anyhow::Result;
pub use command::Command;

/// Writes a line to standard output. If its reader has left, as `head` does, the command still does
/// the rest of its work, and its exit status still gives its verdict.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        match writeln!(std::io::stdout(), $($text)*) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
    }};
}

/// Whether the verdict that a command printed was good.
pub type Passed = bool;

/// Runs a command to its exit status, and gives `report` the cause of a failure. If the command
/// `streams` an answer, a reader that leaves early is no failure.
pub fn run_to_exit(
    command: impl Future<Output = Result<Passed>>,
    streams: bool,
    report: impl FnOnce(String),
) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command);
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) if streams && reader_has_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            report(one_line(&error));
            ExitCode::FAILURE
        }
    }
}

/// Whether an answer was being streamed to a reader that has left. A connection can break in the same
/// way, so standard output itself is asked.
fn reader_has_left(error: &anyhow::Error) -> bool {
    let broken = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    error.downcast_ref().is_some_and(broken)
        && writeln!(io::stdout()).is_err_and(|error| broken(&error))
}
