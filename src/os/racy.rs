//! Loads and stores of bytes that another thread or process may be writing.
//!
//! Each behaves as relaxed atomic accesses of single bytes would, which Rust has no quick way to ask
//! for. Assembly, and a call that the compiler cannot identify, keep it from assuming anything more.

use std::arch::asm;
use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, Ordering};

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

static MEMMOVE: AtomicPtr<c_void> = AtomicPtr::new(libc::memmove as Memmove as *mut c_void);

/// Has `copy` call libc's own `memmove`, and not a sanitizer's. False if it cannot.
pub fn bypass_interceptors() -> bool {
    // SAFETY: libc is loaded already, and stays so.
    let own = unsafe {
        let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if libc.is_null() { libc } else { libc::dlsym(libc, c"memmove".as_ptr()) }
    };
    (!own.is_null()).then(|| MEMMOVE.store(own, Ordering::Relaxed)).is_some()
}

/// # Safety
/// `into.len()` bytes at `from` may be read.
#[inline(always)]
pub unsafe fn load(from: *const u8, into: &mut [u8]) {
    let (words, tail) = into.as_chunks_mut::<8>();
    for (index, word) in words.iter_mut().enumerate() {
        let at = from.wrapping_add(8 * index);
        let value: u64;
        // SAFETY: the caller's promise. Both processors allow unaligned words.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mov {}, [{}]", lateout(reg) value, in(reg) at, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("ldr {}, [{}]", lateout(reg) value, in(reg) at, options(nostack, readonly, preserves_flags));
        }
        *word = value.to_ne_bytes();
    }
    for (index, byte) in tail.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *byte = unsafe { AtomicU8::from_ptr(from.add(8 * words.len() + index).cast_mut()) }
            .load(Ordering::Relaxed);
    }
}

/// # Safety
/// `from.len()` bytes at `into` may be written.
#[inline(always)]
pub unsafe fn store(into: *mut u8, from: &[u8]) {
    let (words, tail) = from.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let (at, value) = (into.wrapping_add(8 * index), u64::from_ne_bytes(*word));
        // SAFETY: the caller's promise. Both processors allow unaligned words.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mov [{}], {}", in(reg) at, in(reg) value, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("str {1}, [{0}]", in(reg) at, in(reg) value, options(nostack, preserves_flags));
        }
    }
    for (index, byte) in tail.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { AtomicU8::from_ptr(into.add(8 * words.len() + index)) }.store(*byte, Ordering::Relaxed);
    }
}

/// # Safety
/// `len` bytes at `from` may be read, and as many at `into` written. They may overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and it is a `memmove`. The compiler cannot know which function is called.
    unsafe {
        std::mem::transmute::<*mut c_void, Memmove>(MEMMOVE.load(Ordering::Relaxed))(
            into.cast(),
            from.cast(),
            len,
        )
    };
}

/// As `copy`, but whole cache lines go straight to memory. It ends with a fence, so later stores follow as usual.
///
/// # Safety
/// As for `copy`. If the two overlap, the bytes are garbled.
pub unsafe fn copy_non_temporal(from: *const u8, into: *mut u8, len: usize) {
    let head = into.align_offset(64).min(len);
    let end = if cfg!(target_arch = "x86_64") { len - (len - head) % 64 } else { head };
    // SAFETY: the caller's promise. The lines are aligned.
    unsafe {
        copy(from, into, head);
        copy(from.add(end), into.add(end), len - end);
        #[cfg(target_arch = "x86_64")]
        {
            for at in (head..end).step_by(64) {
                asm!(
                    ".irp at, 0, 16, 32, 48", "movdqu {word}, [{from} + \\at]", "movntdq [{into} + \\at], {word}", ".endr",
                    from = in(reg) from.add(at), into = in(reg) into.add(at), word = out(xmm_reg) _,
                    options(nostack, preserves_flags)
                );
            }
            asm!("sfence", options(nostack, preserves_flags));
        }
    }
}

/// Gives a word, and how many ticks of the time-stamp counter its cache line took to come. Only x86 counts any.
pub fn timed_load(word: &AtomicU64) -> (u64, u64) {
    // SAFETY: these only read the counter, between the instructions before and those after.
    #[cfg(target_arch = "x86_64")]
    let now = || unsafe {
        use std::arch::x86_64::{_mm_lfence, _rdtsc};
        (_mm_lfence(), _rdtsc(), _mm_lfence()).1
    };
    #[cfg(not(target_arch = "x86_64"))]
    let now = || 0u64;
    let [start, before] = [now(), now()];
    let value = word.load(Ordering::Relaxed);
    (value, now().wrapping_sub(before).saturating_sub(before.wrapping_sub(start)))
}
