//! Having AddressSanitizer or Valgrind report any touch of a buffer that the adapter is to fill.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use super::memory::Span;
use super::{racy, valgrind};

type Hook = unsafe extern "C" fn(*const c_void, usize);

/// AddressSanitizer's calls that poison a range, and free it again.
static ASAN: OnceLock<[Hook; 2]> = OnceLock::new();

pub fn init() {
    // SAFETY: the sanitizer's interface, whose functions take these two arguments.
    let find = |name: &CStr| unsafe {
        std::mem::transmute::<_, Option<Hook>>(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
    };
    if let (Some(poison), Some(free)) =
        (find(c"__asan_poison_memory_region"), find(c"__asan_unpoison_memory_region"))
        && racy::bypass_interceptors()
    {
        let _ = ASAN.set([poison, free]);
    }
}

/// While it lives, the program may not touch the buffer.
pub struct Poison {
    span: Span<'static>,
    /// Valgrind's record of which bits were initialised.
    validity: Option<Vec<u8>>,
    /// How many bytes the adapter has written.
    filled: usize,
}

impl Poison {
    /// `None` under neither tool.
    pub fn new(span: Span<'static>) -> Option<Self> {
        let validity = valgrind::forbid(span);
        if let Some([poison, _]) = ASAN.get() {
            // SAFETY: it touches only the sanitizer's record of the range.
            unsafe { poison(span.as_ptr().cast(), span.len()) };
        }
        (validity.is_some() || ASAN.get().is_some()).then(|| Self { span, validity, filled: 0 })
    }

    /// Notes that the adapter has written up to `len` bytes, and gives how many of them fit.
    pub fn fill(&mut self, len: usize) -> usize {
        self.filled = len.min(self.span.len());
        self.filled
    }
}

impl Drop for Poison {
    fn drop(&mut self) {
        if let Some(validity) = &mut self.validity {
            validity[..self.filled].fill(0);
            valgrind::allow(self.span, validity);
        }
        if let Some([_, free]) = ASAN.get() {
            // SAFETY: it touches only the sanitizer's record of the range.
            unsafe { free(self.span.as_ptr().cast(), self.span.len()) };
        }
    }
}
