//! Memory that one process fills, and that the kernel then keeps read-only for all.

use std::{
    ffi::c_void,
    io,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr, slice,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
};

const HUGE_PAGE: usize = 2 << 20;
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);
const IMMUTABLE: SealFlags = FIXED_SIZE.union(SealFlags::WRITE).union(SealFlags::SEAL);

pub fn create_memfd(name: &str) -> io::Result<OwnedFd> {
    Ok(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

/// Forbids every change, for good. It fails while a writable mapping exists.
pub fn seal(memfd: impl AsFd) -> io::Result<()> {
    Ok(fs::fcntl_add_seals(memfd, IMMUTABLE)?)
}

/// A shared mapping that starts on a huge page, inside a reservation that it owns.
struct Region {
    reservation: *mut c_void,
    start: *mut u8,
    bytes: usize,
}

impl Region {
    fn map(memfd: BorrowedFd, bytes: usize, access: ProtFlags) -> io::Result<Self> {
        let span = bytes.checked_add(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the fixed mapping replaces only part of the reservation just made.
        unsafe {
            let reservation =
                mm::mmap_anonymous(ptr::null_mut(), span, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let start = reservation.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            let region = Self { reservation, start: start.cast(), bytes };
            mm::mmap(start, bytes, access, MapFlags::SHARED | MapFlags::FIXED, memfd, 0)?;
            Ok(region)
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region owns the reservation, and no borrow of it outlives the region.
        let _ = unsafe { mm::munmap(self.reservation, self.bytes + HUGE_PAGE) };
    }
}

/// The contents of a sealed memfd.
pub struct SealedMap(Region);

// SAFETY: nothing can change its bytes, and any thread may unmap them.
unsafe impl Send for SealedMap {}
// SAFETY: the same.
unsafe impl Sync for SealedMap {}

impl SealedMap {
    /// Refuses a file that anyone could still change.
    pub fn new(memfd: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&memfd)?.contains(IMMUTABLE) {
            return Err(io::Error::other("the memory is not sealed"));
        }
        let bytes = fs::seek(&memfd, fs::SeekFrom::End(0))? as usize;
        Region::map(memfd.as_fd(), bytes, ProtFlags::READ).map(Self)
    }
}

impl Deref for SealedMap {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the seals keep the size and the bytes from changing while they are mapped.
        unsafe { slice::from_raw_parts(self.0.start, self.0.bytes) }
    }
}

/// A new memfd, zeroed, while it is being filled.
pub struct WritableMap {
    region: Region,
    memfd: OwnedFd,
}

impl WritableMap {
    pub fn new(name: &str, bytes: usize) -> io::Result<Self> {
        let memfd = create_memfd(name)?;
        fs::ftruncate(&memfd, bytes as u64)?;
        let region = Region::map(memfd.as_fd(), bytes, ProtFlags::READ | ProtFlags::WRITE)?;
        Ok(Self { region, memfd })
    }

    /// Keeps the first `bytes`, and unmaps the memory, so that it can be sealed.
    pub fn finish(self, bytes: usize) -> io::Result<OwnedFd> {
        let bytes = bytes.min(self.region.bytes);
        fs::ftruncate(&self.memfd, bytes as u64)?;
        let whole_pages = bytes / HUGE_PAGE * HUGE_PAGE;
        // Huge pages only make engines start and run faster, so a refusal is no error.
        // SAFETY: the range lies in the mapping, and collapsing keeps its contents.
        unsafe { libc::madvise(self.region.start.cast(), whole_pages, libc::MADV_COLLAPSE) };
        Ok(self.memfd)
    }
}

impl Deref for WritableMap {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: nobody else has the memfd yet, so this is the only way to its bytes.
        unsafe { slice::from_raw_parts(self.region.start, self.region.bytes) }
    }
}

impl DerefMut for WritableMap {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.region.start, self.region.bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_memory_cannot_be_changed_and_unsealed_memory_is_refused() {
        let mut map = WritableMap::new("test", 5).unwrap();
        map.copy_from_slice(b"hello");
        let memfd = map.finish(5).unwrap();
        let writable = || Region::map(memfd.as_fd(), 5, ProtFlags::WRITE).is_ok();
        assert!(SealedMap::new(&memfd).is_err());
        assert!(writable() && rustix::io::pwrite(&memfd, b"j", 0).is_ok());

        seal(&memfd).unwrap();
        assert!(!writable() && rustix::io::pwrite(&memfd, b"c", 0).is_err());
        assert!(fs::ftruncate(&memfd, 1).is_err());
        assert_eq!(&*SealedMap::new(&memfd).unwrap(), b"jello");
    }
}
