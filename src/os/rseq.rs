//! A copy that another process can call off, even if the copying thread is stopped in the middle of it.
//!
//! It runs as a restartable sequence (rseq). Whenever the kernel has descheduled, stopped or signalled the thread, it sends it
//! back to the start, where it looks at a flag before it goes on.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU8;

use super::memory::{Span, View};

/// Where each thread has its `struct rseq`, from its thread pointer.
#[derive(Clone, Copy)]
pub struct Rseq(isize);

impl Rseq {
    /// `None` unless this is x86-64, and glibc has registered its threads, as it does from 2.35 on.
    pub fn get() -> Option<Self> {
        static FOUND: LazyLock<Option<Rseq>> = LazyLock::new(|| {
            // SAFETY: glibc's manual gives these constants these types.
            unsafe {
                let size = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_size".as_ptr()).cast::<u32>().as_ref()?;
                let offset =
                    libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>().as_ref()?;
                (*size != 0 && cfg!(target_arch = "x86_64")).then_some(Rseq(*offset))
            }
        });
        *FOUND
    }

    /// Copies `source` to the start of `into`, while `cancel` is 0. Gives how many bytes moved.
    ///
    /// A change of `cancel` is sure to be seen only once the thread has been off its core.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn copy_unless(self, cancel: &AtomicU8, into: Span, source: View) -> usize {
        let left: usize;
        // SAFETY: both ranges are valid for this length, and the thread's `rseq_cs` is ours until it is cleared. An interrupted
        // `rep movsb` leaves its registers ready to go on.
        unsafe {
            std::arch::asm!(
                // The kernel's `struct rseq_cs`: version, flags, start, length, and where to go instead.
                ".pushsection .data.rel.ro, \"aw\"",
                ".balign 32",
                "2: .quad 0, 4f, 5f - 4f, 3f",
                ".popsection",
                "jmp 3f",
                // glibc's signature, which has to stand before that place, as an undefined instruction.
                ".byte 0x0f, 0xb9, 0x3d",
                ".long 0x53053053",
                "3: lea rax, [rip + 2b]",
                "mov qword ptr fs:[{rseq} + 8], rax",
                "4: cmp byte ptr [{cancel}], 0",
                "jne 5f",
                "rep movsb",
                "5: mov qword ptr fs:[{rseq} + 8], 0",
                rseq = in(reg) self.0,
                cancel = in(reg) cancel.as_ptr(),
                inout("rdi") into.slice(0, source.len()).as_ptr() => _,
                inout("rsi") source.addr() => _,
                inout("rcx") source.len() => left,
                out("rax") _,
                options(nostack),
            );
        }
        source.len() - left
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn copy_unless(self, _: &AtomicU8, _: Span, _: View) -> usize {
        unreachable!("there is no rseq at {}", self.0)
    }
}
