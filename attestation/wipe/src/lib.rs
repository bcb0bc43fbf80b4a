//! Erases what a request leaves behind on the heap and the stack, and measures what it takes.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    mem::MaybeUninit,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

static WIPING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Bytes that this thread has allocated, less those that it has freed. It may wrap.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work`, and says by how many bytes it grew the heap of a [`WipingAllocator`].
pub fn heap_growth<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = ALLOCATED.get();
    (work(), ALLOCATED.get().wrapping_sub(before).cast_signed())
}

/// From now on, [`WipingAllocator`] erases each allocation as it is freed or moved.
pub fn wipe_freed_memory() {
    WIPING.store(true, Relaxed);
}

/// The system allocator, with wiping for the processes that hold plaintext.
pub struct WipingAllocator;

// SAFETY: `System` makes and frees every allocation, and wiping stays inside the one being freed.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get().wrapping_sub(layout.size()));
        // SAFETY: the caller owns `layout.size()` bytes at `memory`, which came from `System`.
        unsafe {
            if WIPING.load(Relaxed) {
                libc::explicit_bzero(memory.cast(), layout.size());
            }
            System.dealloc(memory, layout);
        }
    }

    // The default `realloc` copies and then calls `dealloc`; the system's would leave a copy behind.
}

/// Erases the megabyte of stack below the caller, where returned calls left their locals.
#[inline(never)]
pub fn scrub_stack() {
    let mut area = MaybeUninit::<[u8; 1 << 20]>::uninit();
    // SAFETY: the pointer and length are those of a local.
    unsafe { libc::explicit_bzero(area.as_mut_ptr().cast(), size_of_val(&area)) };
}
