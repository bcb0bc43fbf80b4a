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
mod models;
mod monitor;
mod operator;
pub mod status;
mod store;
pub mod usage;
mod warnings;

pub use appliance::{Appliance, Booted, BootedModel, Ending};
pub use models::check_model;
pub use operator::{Mode, Operator};
pub use store::purge;
