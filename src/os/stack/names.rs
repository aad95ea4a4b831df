//! From return addresses to functions and source lines.

use std::ffi::{CStr, c_void};

/// Within a call instruction of the program or one of its libraries.
pub struct Address {
    at: usize,
    /// From the start of `file`.
    pub offset: usize,
    file: String,
}

/// Where the file that holds some code starts, and its name.
fn file_of(at: usize) -> Option<(usize, String)> {
    // SAFETY: any address may be asked about, and the name is copied at once.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(at as *const c_void, &mut info) != 0 && !info.dli_fname.is_null();
        let path = is_found.then(|| CStr::from_ptr(info.dli_fname).to_string_lossy())?;
        Some((info.dli_fbase.addr(), path.rsplit('/').next()?.into()))
    }
}

impl Address {
    /// `None` if it is in softefa, or in no file.
    pub fn in_program(return_address: usize) -> Option<Self> {
        let at = return_address.checked_sub(1)?;
        let ((start, file), (ours, _)) = (file_of(at)?, file_of(file_of as *const () as usize)?);
        (start != ours).then(|| Self { at, offset: at - start, file })
    }

    /// One for each function that was inlined there.
    fn lines(&self) -> Vec<String> {
        let (mut lines, place) = (Vec::new(), format!("in {}+{:#x}", self.file, self.offset));
        // It takes a return address.
        backtrace::resolve((self.at + 1) as *mut c_void, |symbol| {
            let function = symbol.name().map_or("?".into(), |name| format!("{name:#}"));
            lines.push(match symbol.filename().zip(symbol.lineno()) {
                Some((file, line)) => format!("{function} at {}:{line}", file.display()),
                None => format!("{function} {place}"),
            });
        });
        if lines.is_empty() { vec![format!("? {place}")] } else { lines }
    }
}

/// Leaves out libc's way to `main` or to a thread, and the inner steps of a library that has no source lines.
pub fn lines(frames: &[Address]) -> Vec<String> {
    let mut all = Vec::new();
    for run in frames.chunk_by(|inner, outer| inner.file == outer.file) {
        for (index, frame) in run.iter().enumerate() {
            let is_inner = frame.file.contains(".so") && index > 0 && index + 1 < run.len();
            for line in frame.lines() {
                if line.starts_with("start_thread ") {
                    return all;
                }
                let is_main = line.starts_with("main ");
                if !is_inner || line.contains(" at ") {
                    all.push(line.replace(char::is_control, "?"));
                }
                if is_main {
                    return all;
                }
            }
        }
    }
    all
}
