//! A key that is never swapped out, dumped or moved.

use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const KEY_BYTES: usize = 32;

/// 32 bytes in a locked page of their own, which lasts as long as the process.
pub struct LockedKey(&'static mut [u8; KEY_BYTES]);

impl LockedKey {
    /// All zeros.
    pub fn new() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the page is new, zeroed and never unmapped, and this is its only reference.
        unsafe {
            let page = mm::mmap_anonymous(ptr::null_mut(), KEY_BYTES, access, MapFlags::PRIVATE)?;
            mm::mlock(page, KEY_BYTES)?;
            mm::madvise(page, KEY_BYTES, Advice::LinuxDontDump)?;
            Ok(Self(&mut *page.cast()))
        }
    }

    /// Overwrites the key in place.
    pub fn replace(&mut self, key: &[u8; KEY_BYTES]) {
        self.0.copy_from_slice(key);
    }

    pub fn expose(&self) -> &[u8; KEY_BYTES] {
        self.0
    }
}
