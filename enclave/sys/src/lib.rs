//! The few system calls that need `unsafe`, each behind a safe interface.

mod kernel;
mod locked;
mod memfd;
mod network;
mod process;

pub use kernel::{DEVICE_MAPPER_BYTES, device_mapper, load_module, reset};
pub use locked::LockedKey;
pub use memfd::{SealedMap, WritableMap, create_memfd, seal};
pub use network::{add_default_route, add_neighbour_route, configure_interface};
pub use process::{
    close_inherited_descriptors, cpu_time, end_with_parent, limit_heap_arenas,
    replace_last_argument, reuse_freed_memory, unshare_namespaces,
};
