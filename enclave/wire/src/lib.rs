//! Every message that crosses a process boundary in the appliance, and its bounds.

pub mod blocks;
pub mod boot;
pub mod chat;
pub mod control;
pub mod engine;
pub mod frame;
pub mod gpu;
pub mod host;
pub mod link;
pub mod model;
pub mod rate;
pub mod role;
pub mod socket;
pub mod status;
