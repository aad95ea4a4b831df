//! Being a device to ThreadSanitizer, when the program was built with it.
//!
//! It sees our calls of `memcpy` and `free`, but not the atomics that order them, so it would report races. It is
//! told to ignore all that we do, and given what a program may rely on instead: a post uses its buffers, and
//! comes before any completion that is read after it.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use super::memory::Span;
use super::valgrind;

type Hook = unsafe extern "C" fn(*const c_void, usize);

/// Each takes an address and a length, or ignores what it does not need.
struct Hooks {
    begin_ignoring: Hook,
    end_ignoring: Hook,
    release: Hook,
    acquire: Hook,
    read: Hook,
    write: Hook,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

pub fn init() {
    // SAFETY: the sanitizer's interface, whose functions take at most these two arguments.
    let find = |name: &CStr| unsafe {
        std::mem::transmute::<_, Option<Hook>>(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
    };
    let hooks = || {
        Some(Hooks {
            release: find(c"__tsan_release")?,
            acquire: find(c"__tsan_acquire")?,
            read: find(c"__tsan_read_range")?,
            write: find(c"__tsan_write_range")?,
            // These cover reads too.
            begin_ignoring: find(c"AnnotateIgnoreWritesBegin")?,
            end_ignoring: find(c"AnnotateIgnoreWritesEnd")?,
        })
    };
    let _ = hooks().map(|hooks| HOOKS.set(hooks));
}

/// Has Valgrind too ignore all that we do, so that we may fill buffers that the program may not touch.
pub fn hide_from_valgrind() {
    extern "C" fn nothing(_: *const c_void, _: usize) {}
    extern "C" fn set_quiet<const IS_QUIET: bool>(_: *const c_void, _: usize) {
        valgrind::set_quiet(IS_QUIET);
    }
    if valgrind::is_running() {
        let [release, acquire, read, write] = [nothing as Hook; 4];
        let _ = HOOKS.set(Hooks {
            begin_ignoring: set_quiet::<true>,
            end_ignoring: set_quiet::<false>,
            release,
            acquire,
            read,
            write,
        });
    }
}

pub fn is_on() -> bool {
    HOOKS.get().is_some()
}

#[cold]
fn call(hook: Hook) {
    // SAFETY: the address only names what is synchronised on.
    unsafe { hook((&raw const HOOKS).cast(), 0) }
}

/// While it lives, this thread's accesses are ignored.
pub struct Ignoring(Option<&'static Hooks>);

impl Ignoring {
    #[inline(always)]
    pub fn begin() -> Self {
        Self(HOOKS.get().inspect(|hooks| call(hooks.begin_ignoring)))
    }

    /// What the program has done so far comes before any later `acquire`.
    #[inline(always)]
    pub fn release(&self) {
        self.0.inspect(|hooks| call(hooks.release));
    }

    #[inline(always)]
    pub fn acquire(&self) {
        self.0.inspect(|hooks| call(hooks.acquire));
    }
}

impl Drop for Ignoring {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inspect(|hooks| call(hooks.end_ignoring));
    }
}

/// Call under one `Ignoring`, to run what counts as the program's own.
pub fn as_program(action: impl FnOnce()) {
    let Some(hooks) = HOOKS.get() else { return action() };
    call(hooks.end_ignoring);
    action();
    call(hooks.release);
    call(hooks.begin_ignoring);
}

/// As `as_program`, for a callback that tells the program of something.
pub fn call_back(handler: impl FnOnce()) {
    HOOKS.get().inspect(|hooks| call(hooks.acquire));
    as_program(handler);
}

/// Call under one `Ignoring`, for a buffer that the program is posting.
pub fn post(buffer: Span, is_written: bool) {
    if let Some(Hooks { read, write, .. }) = HOOKS.get().filter(|_| !buffer.is_empty()) {
        // SAFETY: it touches only the sanitizer's record of the range.
        as_program(|| unsafe {
            (if is_written { write } else { read })(buffer.as_ptr().cast(), buffer.len())
        });
    }
}
