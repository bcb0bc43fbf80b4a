//! What a model is, apart from any device: its [`Description`], the [`layout`] of its packed
//! weights, and the one [`forward`] pass. `anchorite-cpu` and `anchorite-cuda` supply that pass's
//! [`Operations`], and each offers an engine a [`Backend`]. An [`encoder`] has no KV cache, and runs
//! on the CPU alone.

pub mod adapter;
mod backend;
mod description;
pub mod encoder;
pub mod format;
mod forward;
pub mod layout;
mod rope;
pub mod sampling;
mod tensor;

pub use backend::{Backend, Batch, Checkpoint, LEAST_OUTPUTS, Limits, Row, lane_jobs};
pub use description::{
    Attention, AttentionKind, BLOCK_TOKENS, Description, Experts, Gate, Head, Heads, Layer,
    MAX_ACTIVE_EXPERTS, MAX_EXPERTS, MAX_HEAD_DIM, Mlp, RmsNorm, WIDE_HEAD_DIM, check_layer_count,
};
pub use format::{Format, Formats, LayerFormats, NumberFormat, Packing};
pub use forward::{Operations, forward};
pub use rope::{Rope, RopeScaling};
