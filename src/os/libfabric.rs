//! Loading libfabric as a program would, for `softefa doctor`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

type Version = unsafe extern "C" fn() -> u32;
type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const c_void, *mut *mut c_void) -> c_int;
type ToStr = unsafe extern "C" fn(*const c_void, c_int) -> *const c_char;

const FI_TYPE_INFO: c_int = 0;

/// # Safety
/// `text` is NULL or a C string.
unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

/// Loads a library for good, and finds a symbol in it. The error is the dynamic linker's.
pub fn symbol(library: &Path, name: &CStr) -> Result<*mut c_void, String> {
    let library = CString::new(library.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: C strings. The library is one that the user's programs load too.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        let address = if handle.is_null() { handle } else { libc::dlsym(handle, name.as_ptr()) };
        if address.is_null() { Err(owned(libc::dlerror())) } else { Ok(address) }
    }
}

pub struct Libfabric {
    pub path: String,
    version: u32,
    getinfo: GetInfo,
    tostr: ToStr,
}

impl Libfabric {
    pub fn load() -> Result<Self, String> {
        let find = |name| symbol(Path::new("libfabric.so.1"), name);
        let version = find(c"fi_version")?;
        // SAFETY: the types are those of libfabric's headers, and a zeroed `Dl_info` is valid.
        unsafe {
            let mut place: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(version, &mut place);
            Ok(Self {
                path: owned(place.dli_fname),
                version: std::mem::transmute::<*mut c_void, Version>(version)(),
                getinfo: std::mem::transmute::<*mut c_void, GetInfo>(find(c"fi_getinfo")?),
                tostr: std::mem::transmute::<*mut c_void, ToStr>(find(c"fi_tostr")?),
            })
        }
    }

    pub fn version(&self) -> (u32, u32) {
        (self.version >> 16, self.version & 0xffff)
    }

    /// The first entry that `fi_getinfo` offers with no hints, as libfabric prints it. The list leaks.
    pub fn first_info(&self) -> Option<String> {
        let mut info = null_mut();
        // SAFETY: both calls are made as their manual pages say.
        unsafe {
            let found = (self.getinfo)(self.version, null(), null(), 0, null(), &mut info) == 0;
            found.then(|| owned((self.tostr)(info, FI_TYPE_INFO)))
        }
    }
}
