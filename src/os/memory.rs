//! Memory that others may write at any time: a caller's buffers, and mappings shared with peers.
//!
//! No Rust reference to such bytes is ever formed, and no plain access is made to them: that would be
//! a data race. They are used as atomics, or copied by code that the compiler cannot see into.

use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::fork::Process;
use super::racy;

/// Bytes that may be read.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct View<'a>(Span<'a>);

/// Bytes that may be read and written.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span<'a> {
    ptr: *mut u8,
    len: usize,
    memory: PhantomData<&'a [AtomicU8]>,
}

// SAFETY: a span is an address and a length, and every access allows for other writers.
unsafe impl Send for Span<'_> {}
// SAFETY: as for Send.
unsafe impl Sync for Span<'_> {}

#[derive(Clone, Copy, PartialEq)]
pub enum Stores {
    Cached,
    /// Past the caches, for a reader that shares none with us.
    NonTemporal,
}

impl<'a> Span<'a> {
    pub const EMPTY: Self = Self { ptr: ptr::null_mut(), len: 0, memory: PhantomData };

    /// # Safety
    /// The bytes must stay valid, for the accesses made, as long as the span is used. For a C
    /// caller's buffer, that is its promise to leave the buffer be until the work completes.
    pub unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self { ptr: ptr.cast_mut(), len, memory: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.ptr
    }

    pub fn addr(self) -> u64 {
        self.ptr as u64
    }

    pub fn addresses(self) -> Range<u64> {
        self.addr()..self.addr().saturating_add(self.len as u64)
    }

    pub fn view(self) -> View<'a> {
        View(self)
    }

    #[inline(always)]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            ptr: self.ptr.wrapping_add(offset),
            len,
            ..self
        })
    }

    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("range within the span")
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len.wrapping_sub(count))
    }

    /// Both as one, if `next` starts where this ends.
    #[inline(always)]
    pub fn join(self, next: Self) -> Option<Self> {
        (self.ptr.wrapping_add(self.len) == next.ptr).then_some(Self { len: self.len + next.len, ..self })
    }

    /// Copies `source` to the start of the span.
    #[inline(always)]
    pub fn write(self, source: View) {
        let (target, len) = (self.slice(0, source.len()), source.len());
        match len {
            8..=16 => target.write_ends::<u64>(source),
            17..=32 => target.write_ends::<[u64; 2]>(source),
            4..8 => target.write_ends::<u32>(source),
            2..4 => target.write_ends::<u16>(source),
            1 => target.put(0, source.read::<u8>(0)),
            0 => {}
            // SAFETY: both ranges are valid for this length.
            _ => unsafe { racy::copy(source.0.ptr, target.ptr, len) },
        }
    }

    /// Copies the first and the last `T`, which may overlap. That is quicker than a call.
    #[inline(always)]
    fn write_ends<T: FromBytes + IntoBytes + Immutable>(self, source: View) {
        let last = source.len() - size_of::<T>();
        let (front, back): (T, T) = (source.read(0), source.read(last));
        self.put(0, front);
        self.put(last, back);
    }

    /// As `write`, for ranges that do not overlap.
    #[inline(always)]
    pub fn write_with(self, stores: Stores, source: View) {
        match stores {
            Stores::Cached => self.write(source),
            // SAFETY: both ranges are valid for this length.
            Stores::NonTemporal => unsafe {
                racy::copy_non_temporal(source.0.ptr, self.slice(0, source.len()).ptr, source.len())
            },
        }
    }

    /// Asks for the cache line at `offset`, ready to be written. It is only a hint, so any offset will do.
    #[inline(always)]
    pub fn prefetch_for_write(self, offset: usize) {
        prefetch_for_write(self.addr().wrapping_add(offset as u64));
    }

    /// Asks for the start of each page, so that a copy finds the page tables walked and the prefetcher going.
    #[inline]
    pub fn prefetch(self) {
        for at in (self.ptr.align_offset(4096)..self.len).step_by(4096) {
            self.prefetch_line(at);
            self.prefetch_line(at + 64);
        }
    }

    /// Prefetches the `len` bytes that follow a range, if they are within the span.
    #[inline]
    pub fn prefetch_after(self, offset: usize, len: usize) {
        self.get(offset + len, len).into_iter().for_each(Self::prefetch);
    }

    #[inline(always)]
    pub fn prefetch_line(self, offset: usize) {
        let line = self.ptr.wrapping_add(offset);
        // SAFETY: a prefetch neither faults nor changes a byte.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetcht1 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }

    /// As `write`, but a reader sees each byte written once, in rising order.
    pub fn write_in_order(self, source: View) {
        let mut at = 0;
        while at < source.len() {
            if source.len() - at >= 8 && (self.addr() + at as u64).is_multiple_of(8) {
                self.atomic::<AtomicU64>(at).store(source.read(at), Ordering::Release);
                at += 8;
            } else {
                self.atomic::<AtomicU8>(at).store(source.read(at), Ordering::Release);
                at += 1;
            }
        }
    }

    #[inline(always)]
    pub fn put<T: IntoBytes + Immutable>(self, offset: usize, value: T) {
        // SAFETY: `slice` checks the range.
        unsafe { racy::store(self.slice(offset, size_of::<T>()).ptr, value.as_bytes()) }
    }

    #[inline(always)]
    pub fn atomic<A: Atomic>(self, offset: usize) -> &'a A {
        let ptr = self.slice(offset, size_of::<A>()).ptr.cast::<A>();
        assert!(ptr.is_aligned());
        // SAFETY: in range and aligned, and an atomic integer allows any bytes and any writer.
        unsafe { &*ptr }
    }
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Asks for a cache line, ready to be written. It is only a hint, so any address will do.
#[inline(always)]
pub fn prefetch_for_write(addr: u64) {
    // SAFETY: a prefetch neither faults nor changes a byte.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) addr, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) addr, options(nostack, readonly, preserves_flags));
    }
}

/// The atomic integers.
pub trait Atomic: sealed::Sealed {}
impl<A: sealed::Sealed> Atomic for A {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::AtomicU8 {}
    impl Sealed for super::AtomicU16 {}
    impl Sealed for super::AtomicU32 {}
    impl Sealed for super::AtomicU64 {}
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { ptr: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        View(Span { ptr: bytes.as_ptr().cast_mut(), len: bytes.len(), memory: PhantomData })
    }
}

impl View<'_> {
    pub fn len(self) -> usize {
        self.0.len
    }

    pub fn addr(self) -> u64 {
        self.0.addr()
    }

    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        View(self.0.slice(offset, len))
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        View(self.0.skip(count))
    }

    #[inline(always)]
    pub fn read<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        // SAFETY: `slice` checks the range.
        unsafe { racy::load(self.0.slice(offset, size_of::<T>()).ptr, value.as_mut_bytes()) };
        value
    }

    /// Copies a header out, once, and gives the rest.
    #[inline(always)]
    pub fn split<T: FromBytes + IntoBytes>(self) -> Option<(T, Self)> {
        (self.len() >= size_of::<T>()).then(|| (self.read(0), self.skip(size_of::<T>())))
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len());
        // SAFETY: there is room for them, and they are written before they count.
        unsafe {
            Span::from_raw(bytes.as_mut_ptr().add(bytes.len()), self.len()).write(self);
            bytes.set_len(bytes.len() + self.len());
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.append_to(&mut bytes);
        bytes
    }
}

/// Zeroed bytes of our own that another process may be given the address of.
#[derive(Default)]
pub struct Buffer(Vec<AtomicU8>);

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self(std::iter::repeat_with(AtomicU8::default).take(len).collect())
    }

    pub fn span(&self) -> Span<'_> {
        Span { ptr: self.0.as_ptr().cast_mut().cast(), len: self.0.len(), memory: PhantomData }
    }
}

/// A shared, writable mapping of a whole file, which a forked child does not inherit.
/// Its length is a constant, so that most checks on accesses to it fold away.
pub struct Mmap<const LEN: usize> {
    start: Span<'static>,
    made_by: Process,
}

impl<const LEN: usize> Mmap<LEN> {
    pub fn new(file: BorrowedFd) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused range.
        let ptr = unsafe { mm::mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, file, 0) }?;
        let start = Span { ptr: ptr.cast(), len: 0, memory: PhantomData };
        let map = Self { start, made_by: Process::current() };
        // SAFETY: our own range, which inherited objects never touch in a child.
        unsafe { mm::madvise(ptr, LEN, Advice::LinuxDontFork) }?;
        Ok(map)
    }

    /// Makes the pages from `offset` on read-only. A write to them then ends the process.
    pub fn protect_from(&self, offset: usize) -> rustix::io::Result<()> {
        let rest = self.span().skip(offset);
        // SAFETY: our own range.
        unsafe { mm::mprotect(rest.ptr.cast(), rest.len, mm::MprotectFlags::READ) }
    }

    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: mappings start on a page.
        unsafe { std::hint::assert_unchecked(self.start.ptr.addr().is_multiple_of(4096)) };
        Span { len: LEN, ..self.start }
    }
}

impl<const LEN: usize> Drop for Mmap<LEN> {
    fn drop(&mut self) {
        if self.made_by.is_current() {
            // SAFETY: our own mapping, and every span of it borrowed from `self`.
            let _ = unsafe { mm::munmap(self.start.ptr.cast(), LEN) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Span, Stores};

    #[test]
    fn a_write_fills_its_range_and_no_more() {
        let source = Vec::from_iter((0..300).map(|at| (at % 255) as u8 + 1));
        for (start, len) in (0..64).flat_map(|start| (0..260).map(move |len| (start, len))) {
            for stores in [Stores::Cached, Stores::NonTemporal] {
                let (mut written, mut expected, source) = ([0; 384], [0; 384], &source[start % 7..][..len]);
                Span::from(&mut written[start..]).write_with(stores, source.into());
                expected[start..][..len].copy_from_slice(source);
                assert_eq!(written, expected);
            }
        }
    }
}
