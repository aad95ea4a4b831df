//! The libfabric that loaded us: the few functions that we need of it, and whether it was told to use us.
//!
//! We do not link against libfabric. Its functions are looked up in the copy that loaded us, by
//! symbol version, so one build serves every release and the C API works without it.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use crate::error::Result;
use crate::provider::abi::structs::{fi_info, fi_provider};
use crate::settings::Settings;

pub struct Core {
    pub version: u32,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub param_define:
        unsafe extern "C" fn(*const fi_provider, *const c_char, u32, *const c_char, ...) -> c_int,
    pub log_enabled: unsafe extern "C" fn(*const fi_provider, u32, u32) -> c_int,
    pub log: unsafe extern "C" fn(*const fi_provider, u32, u32, *const c_char, c_int, *const c_char, ...),
}

static CORE: OnceLock<Option<Core>> = OnceLock::new();

pub fn core() -> Result<&'static Core> {
    CORE.get_or_init(find_core)
        .as_ref()
        .ok_or_else(|| err!(libc::ENOSYS, "cannot find the libfabric that loaded softefa"))
}

fn find_core() -> Option<Core> {
    /// # Safety
    /// F is the function's type.
    unsafe fn find<F>(library: *mut c_void, name: &CStr, version: &CStr) -> Option<F> {
        // SAFETY: C strings, and the caller's promise.
        unsafe {
            let address = libc::dlvsym(library, name.as_ptr(), version.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }
    // SAFETY: the types are those of libfabric's headers.
    unsafe {
        // By name, since it may have been loaded privately. If not found, NULL means "anywhere".
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let first = c"FABRIC_1.0";
        Some(Core {
            version: find::<unsafe extern "C" fn() -> u32>(library, c"fi_version", first)?(),
            // This version exists in 1.17 too, and allocates structs of the running library's size.
            dupinfo: find(library, c"fi_dupinfo", c"FABRIC_1.3")?,
            freeinfo: find(library, c"fi_freeinfo", c"FABRIC_1.3")?,
            param_define: find(library, c"fi_param_define", first)?,
            log_enabled: find(library, c"fi_log_enabled", first)?,
            log: find(library, c"fi_log", first)?,
        })
    }
}

/// What the environment said when libfabric read it. Programs may change it afterwards.
pub struct Selection {
    /// Ours, as a provider.
    pub name: &'static str,
    is_named: bool,
}

pub static SELECTION: LazyLock<Selection> = LazyLock::new(|| {
    const FILE: &str = "libsoftefa-fi.so";
    let name = if Settings::from_env_lossy().as_efa { "efa" } else { "softefa" };
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    // A leading ^ makes the whole list one of providers to leave out.
    let providers = variable("FI_PROVIDER").to_string_lossy().into_owned();
    let named = !providers.starts_with('^') && lists(&providers, name);
    // A leading @ sets the order of preference, and a + marks a plugin's own path.
    let path = variable("FI_PROVIDER_PATH");
    let path = path.as_bytes().strip_prefix(b"@").unwrap_or(path.as_bytes());
    let on_path = path.split(|byte| *byte == b':').any(|entry| match entry {
        [] => false,
        [b'+', file @ ..] => file.ends_with(FILE.as_bytes()),
        directory => Path::new(OsStr::from_bytes(directory)).join(FILE).exists(),
    });
    Selection { name, is_named: named || on_path }
});

fn lists(providers: &str, name: &str) -> bool {
    providers.split([',', ';']).any(|provider| provider.eq_ignore_ascii_case(name))
}

/// Open MPI and others take any provider that they are offered, so being installed is not enough.
pub fn is_asked_for(prov_name: Option<&str>) -> bool {
    SELECTION.is_named || prov_name.is_some_and(|providers| lists(providers, SELECTION.name))
}
