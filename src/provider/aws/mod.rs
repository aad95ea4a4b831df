//! How AWS's provider behaves where ours, by default, is kinder. Under `FI_SOFTEFA_STRICT` ours does the same.
//!
//! Each difference is decided in one of these files: `hints` for `fi_getinfo`, `refusals` for control calls, `transfers`
//! for data transfer calls, and `entries` for completions. `c-tests/differential` holds them against libfabric 2.6.

pub mod entries;
mod env;
mod hints;
mod refusals;
pub mod transfers;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::efa::{Context, Devices, Misuse};
use crate::error::{Error, Result};
use crate::os::{Span, sys};
use crate::provider::abi::constants::version;
use env::Env;

/// Where `fi_getinfo` is to look.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: u64,
}

#[derive(Clone)]
pub struct Aws {
    pub is_strict: bool,
    env: Env,
    context: Arc<Context>,
    api_version: u32,
    /// The domain would also use the shm provider, for peers on its host.
    has_shm: Arc<AtomicBool>,
    /// The least size of a CQ of fabric `efa`.
    cq_size: usize,
}

impl Aws {
    pub fn new(context: &Arc<Context>, api_version: u32) -> Result<Self> {
        let (env, is_strict) = (Env::read(), context.is_strict);
        let aws = Self {
            is_strict,
            context: context.clone(),
            api_version,
            has_shm: Arc::default(),
            cq_size: env.cq_size,
            env,
        };
        match aws.env.mistake() {
            Some(mistake) => aws.crashes(err!(libc::EINVAL, "{mistake}")).map(|()| aws),
            None => Ok(aws),
        }
    }

    pub fn has_gpus(&self) -> bool {
        self.context.has_gpus()
    }

    /// Whether AWS's provider could copy device memory with CUDA's calls.
    pub fn may_call_cuda(&self) -> bool {
        self.has_gpus() && self.api_version >= version(1, 18)
    }

    fn has_shm(&self) -> bool {
        self.has_shm.load(Ordering::Relaxed)
    }

    /// One endpoint that forbids shm takes it from its whole domain.
    pub fn drop_shm(&self) {
        self.has_shm.store(false, Ordering::Relaxed);
    }

    /// Has the checker report a call that AWS's provider takes, and gets wrong.
    fn warns(&self, call: impl Display, rule: &'static str, remedy: &'static str) {
        self.context.misuse(Misuse { operation: &call, qpn: None, posted: None, rule, remedy });
    }

    /// Whether the text of an error may be written to `room`, which `fi_cq_readerr` was given as `size` bytes.
    pub fn takes_err_data(&self, room: Span, size: usize) -> bool {
        let is_usable = size <= u32::MAX as usize && sys::populate(room, true).is_ok();
        if !is_usable {
            self.context.grave_misuse(Misuse {
                operation: &format_args!("fi_cq_readerr with err_data {:#x} and err_data_size {size:#x}", room.addr()),
                qpn: None,
                posted: None,
                rule: "its entry is not initialised, and the provider would write the error's text to that address",
                remedy: "zero the struct fi_cq_err_entry before each call, or set both fields to a buffer of your own",
            });
        }
        is_usable
    }

    /// A call that only AWS's provider refuses. Where we take it, the checker reports it.
    fn refuses(
        &self,
        errno: i32,
        call: impl Display,
        rule: &'static str,
        remedy: &'static str,
    ) -> Result<()> {
        ensure!(!self.is_strict, errno, "{call}: {rule}");
        self.warns(call, rule, remedy);
        Ok(())
    }

    /// A call that only AWS's provider does not survive.
    fn crashes(&self, error: Error) -> Result<()> {
        let error = report_crash(&self.context, error);
        if self.is_strict { Err(error) } else { Ok(()) }
    }
}

/// For an error that we always give, where AWS's provider crashes.
#[cold]
pub fn crash(error: Error) -> Error {
    match Devices::current() {
        Some(devices) => report_crash(&devices.contexts[0], error),
        None => error,
    }
}

fn report_crash(context: &Context, error: Error) -> Error {
    let (rule, remedy) =
        ("AWS's provider does not check for this, and crashes", "mend the call, as no error will tell you");
    context.grave_misuse(Misuse { operation: &error, qpn: None, posted: None, rule, remedy });
    error
}

/// As `ensure!`, for what crashes AWS's provider.
macro_rules! survives {
    ($holds:expr, $($error:tt)+) => { if !$holds { return Err($crate::provider::aws::crash(err!($($error)+))); } };
}
pub(crate) use survives;
