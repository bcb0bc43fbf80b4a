//! The operator's side of the appliance. Tenants trust none of it.

pub mod admin;
mod appliance;
pub mod board;
mod channel;
mod collateral;
pub mod config;
pub mod files;
mod guest;
mod health;
mod hub;
pub mod log;
mod metrics;
pub mod model;
mod monitor;
mod operator;
mod progress;
mod store;
pub mod usage;
mod warnings;

pub use appliance::{Appliance, Booted, Ending};
pub use operator::Operator;
pub use store::purge;

/// Leaves out a cause that the message before it already quotes.
pub fn one_line(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| cause.to_string().replace(char::is_control, " "));
    causes
        .reduce(|line, cause| if line.contains(&cause) { line } else { format!("{line}: {cause}") })
        .unwrap_or_default()
}

/// Writes a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
#[macro_export]
macro_rules! note {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($text)*);
    }};
}
