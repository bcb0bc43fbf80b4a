//! The whole appliance, as the real program, with a tiny random model.

mod api;
mod audit;
mod cache;
mod command_line;
mod credentials;
mod faults;
mod pooled;
mod quotas;
mod refusals;
mod support;
mod wiping;
