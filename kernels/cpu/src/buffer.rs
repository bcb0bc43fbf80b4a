//! Memory that is taken on first use, and written by several threads at once.

use std::{io, marker::PhantomData, ops::Deref, ops::DerefMut, slice};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

/// Zeroed and page-aligned.
pub struct Buffer<T>(MmapMut, PhantomData<T>);

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len * size_of::<T>()).no_reserve_swap().map_anon()?;
        Ok(Self(map, PhantomData))
    }

    /// Only a hint: small pages give the same results.
    pub fn prefer_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        let _ = self.0.advise(memmap2::Advice::HugePage);
        self
    }

    /// Zeroes the range, and gives its whole pages back.
    pub fn erase(&mut self, range: std::ops::Range<usize>) {
        const LARGEST_PAGE: usize = 64 << 10;
        self[range.clone()].fill(T::zeroed());
        let start = (range.start * size_of::<T>()).next_multiple_of(LARGEST_PAGE);
        let bytes =
            (range.end * size_of::<T>()).saturating_sub(start) / LARGEST_PAGE * LARGEST_PAGE;
        if bytes > 0 {
            // SAFETY: the pages are borrowed mutably, and read as zeros both before and after.
            let _ = unsafe {
                self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, bytes)
            };
        }
    }

    pub fn split(&mut self) -> Split<'_, T> {
        Split::of(self)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// A buffer lent to a task, whose items each take their own parts.
pub struct Split<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part`, whose callers keep their parts disjoint.
unsafe impl<T: Send> Sync for Split<'_, T> {}

impl<'a, T> Split<'a, T> {
    pub fn of(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is still in use overlaps this one.
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and unaliased by the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
