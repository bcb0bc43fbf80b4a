//! The operator's side of the appliance. Tenants trust none of it.

pub mod admin;
mod appliance;
mod channel;
mod collateral;
pub mod config;
mod guest;
mod health;
pub mod log;
mod metrics;
mod monitor;
mod operator;
pub mod status;
mod store;
pub mod usage;
mod warnings;

pub use appliance::{Appliance, Booted, Ending};
pub use operator::Operator;
pub use store::purge;
