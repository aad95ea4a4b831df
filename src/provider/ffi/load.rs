//! Being loaded: `fi_prov_ini`, and what it tells libfabric.

use std::cell::UnsafeCell;
use std::ffi::{CString, c_int};
use std::sync::Once;

use super::core::{Core, SELECTION, core, is_asked_for};
use super::object::Shared;
use super::{fabric, getinfo};
use crate::error::contain;
use crate::provider::abi::constants::{
    FI_LOG_CORE, FI_LOG_DEBUG, FI_LOG_INFO, FI_LOG_WARN, FI_PARAM_STRING, version,
};
use crate::provider::abi::structs::{Entry, fi_provider};
use crate::settings;

/// The highest API version that we know. The core skips a provider below what a program asks for.
const API_VERSION: u32 = version(2, 6);
/// A plugin displaces the built-in provider of its name only if its version is higher.
const VERSION_AS_EFA: u32 = version(999, 0);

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
            if SELECTION.name == "efa" {
                ((*provider).name, (*provider).version) = (c"efa".as_ptr(), VERSION_AS_EFA);
            }
        }
        crate::logging::forward_to(log_to_libfabric);
        Ok(provider)
    };
    contain(describe).unwrap_or(std::ptr::null_mut())
}
