//! The whole appliance, as the real program, with a tiny random model.

mod api;
mod audit;
mod bucket;
mod cache;
mod client;
mod command_line;
mod compat;
mod credentials;
mod faults;
mod memory;
mod mistakes;
mod operations;
mod policies;
mod pooled;
mod quotas;
mod receipts;
mod refusals;
mod releases;
mod replicas;
mod shaping;
mod support;
mod usage;
