//! Every message that crosses a process boundary in the appliance, and its bounds.

pub mod engine;
pub mod frame;
pub mod model;
