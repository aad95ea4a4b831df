//! Being loaded: `fi_prov_ini`, and the few functions that we need of libfabric itself.
//!
//! We do not link against libfabric. Its functions are looked up in the copy that loaded us, by
//! symbol version, so one build serves every release and the C API works without it.

use std::cell::UnsafeCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{LazyLock, Once, OnceLock};

use super::*;
use crate::settings::{self, Settings};

/// The highest API version that we know. The core skips a provider below what a program asks for.
const API_VERSION: u32 = version(2, 6);
/// A plugin displaces the built-in provider of its name only if its version is higher.
const VERSION_AS_EFA: u32 = version(999, 0);

pub struct Core {
    pub version: u32,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    param_define: unsafe extern "C" fn(*const fi_provider, *const c_char, u32, *const c_char, ...) -> c_int,
    log_enabled: unsafe extern "C" fn(*const fi_provider, u32, u32) -> c_int,
    log: unsafe extern "C" fn(*const fi_provider, u32, u32, *const c_char, c_int, *const c_char, ...),
}

static CORE: OnceLock<Option<Core>> = OnceLock::new();

/// The core writes to it, so it lies in a cell.
static PROVIDER: Shared<UnsafeCell<fi_provider>> = Shared(UnsafeCell::new(fi_provider {
    version: version(0, 1),
    fi_version: API_VERSION,
    context: [0; 4],
    name: c"softefa".as_ptr(),
    getinfo: getinfo::getinfo as Entry,
    fabric: fabric::fabric as Entry,
    // Endpoints may still be open at exit, so there is nothing that is safe to free.
    cleanup: std::ptr::null(),
}));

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

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).unwrap_or_default()
}

fn log_to_libfabric(record: &log::Record) {
    let level = match record.level() {
        log::Level::Error | log::Level::Warn => FI_LOG_WARN,
        log::Level::Info => FI_LOG_INFO,
        log::Level::Debug | log::Level::Trace => FI_LOG_DEBUG,
    };
    let (Ok(core), provider) = (core(), PROVIDER.0.get()) else { return };
    // SAFETY: C strings, with the text as an argument and never as the format.
    unsafe {
        if (core.log_enabled)(provider, level, FI_LOG_CORE) != 0 {
            let (place, text) = (
                c_string(record.target().trim_start_matches("softefa::")),
                c_string(record.args().to_string()),
            );
            let line = record.line().unwrap_or(0) as c_int;
            (core.log)(provider, level, FI_LOG_CORE, place.as_ptr(), line, c"%s\n".as_ptr(), text.as_ptr());
        }
    }
}

/// What the environment said when libfabric read it. Programs may change it afterwards.
struct Invitation {
    name: &'static str,
    stands: bool,
}

static INVITATION: LazyLock<Invitation> = LazyLock::new(|| {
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
    Invitation { name, stands: named || on_path }
});

fn lists(providers: &str, name: &str) -> bool {
    providers.split([',', ';']).any(|provider| provider.eq_ignore_ascii_case(name))
}

/// Open MPI and others take any provider that they are offered, so being installed is not enough.
pub fn is_asked_for(prov_name: Option<&str>) -> bool {
    INVITATION.stands || prov_name.is_some_and(|providers| lists(providers, INVITATION.name))
}

fn define_parameters(core: &Core) {
    // Parameters are named after their provider, and ours are always FI_SOFTEFA_*.
    static NAMESAKE: Shared<fi_provider> = Shared(fi_provider {
        version: 0,
        fi_version: API_VERSION,
        context: [0; 4],
        name: c"softefa".as_ptr(),
        getinfo: std::ptr::null(),
        fabric: std::ptr::null(),
        cleanup: std::ptr::null(),
    });
    for setting in settings::TABLE {
        let (name, help) = (c_string(setting.name.to_lowercase()), c_string(setting.help));
        // SAFETY: C strings, which the core copies.
        unsafe {
            (core.param_define)(&NAMESAKE.0, name.as_ptr(), FI_PARAM_STRING, c"%s".as_ptr(), help.as_ptr())
        };
    }
}

/// Runs in every libfabric program that can see the plugin, so it only describes us.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let describe = || {
        let (asked, provider) = (is_asked_for(None), PROVIDER.0.get());
        let core = core().inspect_err(|error| {
            if asked {
                crate::logging::print(error)
            }
        })?;
        // libfabric calls again for each further folder that has a link to this file.
        static DEFINED: Once = Once::new();
        DEFINED.call_once(|| define_parameters(core));
        // SAFETY: the core calls us under its lock, before it has the pointer.
        unsafe {
            (*provider).fi_version = API_VERSION.max(core.version);
            if INVITATION.name == "efa" {
                ((*provider).name, (*provider).version) = (c"efa".as_ptr(), VERSION_AS_EFA);
            }
        }
        crate::logging::forward_to(log_to_libfabric);
        Ok(provider)
    };
    contain(describe).unwrap_or(std::ptr::null_mut())
}
