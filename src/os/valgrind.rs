//! Requests to Valgrind. Without it, each is a few instructions that do nothing.

use super::memory::View;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERR_DISABLEMENT: usize = 0x1801;
const MAKE_MEM_DEFINED: usize = 0x4d43_0002;

#[inline(always)]
fn request(what: usize, first: usize, second: usize) -> usize {
    let (request, mut answer) = (&[what, first, second, 0, 0, 0], 0usize);
    // SAFETY: the rotations add up to whole turns, and the request is only read.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request, inout("rdx") answer, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") request, inout("x3") answer, options(nostack),
        );
    }
    answer
}

#[inline]
pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// For bytes that are on their way to or from a peer. A device does not care whether they were initialised.
#[inline]
pub fn mark_defined(bytes: View) {
    request(MAKE_MEM_DEFINED, bytes.addr() as usize, bytes.len());
}

/// Reports nothing that happens in the call.
#[inline]
pub fn quietly<T>(call: impl FnOnce() -> T) -> T {
    request(CHANGE_ERR_DISABLEMENT, 1, 0);
    let result = call();
    request(CHANGE_ERR_DISABLEMENT, usize::MAX, 0);
    result
}
