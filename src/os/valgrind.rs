//! Requests to Valgrind. Without it, each is a few instructions that do nothing.

use super::memory::{Span, View};

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERR_DISABLEMENT: usize = 0x1801;
const MAKE_MEM_NOACCESS: usize = 0x4d43_0000;
const MAKE_MEM_DEFINED: usize = 0x4d43_0002;
const GET_VBITS: usize = 0x4d43_0008;
const SET_VBITS: usize = 0x4d43_0009;

#[inline(always)]
fn request(what: usize, [first, second, third]: [usize; 3]) -> usize {
    let (request, mut answer) = (&[what, first, second, third, 0, 0], 0usize);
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
    request(RUNNING_ON_VALGRIND, [0; 3]) != 0
}

/// For bytes that are on their way to or from a peer. A device does not care whether they were initialised.
#[inline]
pub fn mark_defined(bytes: View) {
    request(MAKE_MEM_DEFINED, [bytes.addr() as usize, bytes.len(), 0]);
}

/// Has any touch of the span reported. Gives what `allow` needs, unless the span was forbidden already.
pub fn forbid(span: Span) -> Option<Vec<u8>> {
    let (start, mut validity) = (span.addr() as usize, is_running().then(|| vec![0; span.len()])?);
    (request(GET_VBITS, [start, validity.as_mut_ptr().expose_provenance(), span.len()]) == 1).then(|| {
        request(MAKE_MEM_NOACCESS, [start, span.len(), 0]);
        validity
    })
}

/// `validity` has a 0 for each bit that is initialised.
pub fn allow(span: Span, validity: &[u8]) {
    mark_defined(span.view());
    request(SET_VBITS, [span.addr() as usize, validity.as_ptr().expose_provenance(), validity.len()]);
}

/// Stops this thread's reports, or undoes one such stop.
#[inline]
pub fn set_quiet(is_quiet: bool) {
    request(CHANGE_ERR_DISABLEMENT, [if is_quiet { 1 } else { usize::MAX }, 0, 0]);
}

/// Reports nothing that happens in the call.
#[inline]
pub fn quietly<T>(call: impl FnOnce() -> T) -> T {
    set_quiet(true);
    let result = call();
    set_quiet(false);
    result
}
