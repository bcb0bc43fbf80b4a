//! The few system calls that need `unsafe`, each behind a safe interface.

mod locked;
mod memfd;
mod process;
mod wipe;

pub use locked::LockedKey;
pub use memfd::{SealedMap, WritableMap, create_memfd, seal};
pub use process::{close_inherited_descriptors, cpu_time, limit_heap_arenas, unshare_namespaces};
pub use wipe::{WipingAllocator, scrub_stack, wipe_freed_memory};
