//! `fid_cq`.

use std::ffi::{CStr, c_char, c_int};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use super::args::{control_wait, copy_text, read, write};
use super::object::{Child, Class, Object, body, domain_of, guard, guard_count, open, report, try_body};
use crate::efa::{self, Status, Yielding};
use crate::error::{Result, contain};
use crate::os::Span;
use crate::provider::abi::constants::{
    FI_AFFINITY, FI_CLASS_CQ, FI_CQ_COND_THRESHOLD, FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_MSG, FI_CQ_FORMAT_TAGGED,
    FI_EAVAIL, FI_GETWAIT, FI_GETWAITOBJ, FI_WAIT_UNSPEC, version,
};
use crate::provider::abi::structs::{
    CQ_ERR_SRC_ADDR, fi_cq_attr, fi_cq_err_entry, fi_cq_tagged_entry, fi_ops_cq, fid, fid_cq,
};
use crate::provider::completion::{BoundCq, Objects};
use crate::provider::cq::{Completion, Reader};
use crate::provider::domain::{State, Waitable};
use crate::provider::info::Flavor;
use crate::provider::wait::{self, WaitObject};

pub struct Cq {
    pub child: Child,
    pub wait: WaitObject,
    /// Of one entry.
    words: usize,
    /// A blocking read waits for as many entries as its condition says.
    has_threshold: bool,
    hides_fd: bool,
    signalled: AtomicBool,
}

object!(Cq: fid_cq, FI_CLASS_CQ { control: control });

table!(OPS: fi_ops_cq {
    read: cq_read, readfrom: readfrom, readerr: readerr, sread: sread, sreadfrom: sreadfrom, signal: signal,
    strerror: strerror,
});

impl Object for Cq {
    fn close(&self) -> Result<()> {
        self.child.control(|state| {
            ensure!(
                state.objects.cqs[self.child.index].eps.is_empty(),
                libc::EBUSY,
                "an endpoint is bound to the CQ"
            );
            state.objects.cqs.remove(self.child.index);
            Ok(())
        })
    }
}

/// Makes a look at a CQ or counter, which tells `State::yielding` what it found. After many that find nothing, this yields the core.
#[inline(always)]
pub fn poll<R>(child: &Child, look: impl FnOnce(&mut State) -> R) -> R {
    let (result, is_idle) = child.data(
        #[inline(always)]
        |state| (look(state), state.yielding.is_due()),
    );
    if is_idle {
        yield_core(child);
    }
    result
}

#[cold]
fn yield_core(child: &Child) {
    let handed_over = Yielding::yield_core();
    child.data(|state| state.yielding.learn(handed_over));
}

pub unsafe extern "C" fn cq_open(
    domain: *mut fid,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let (domain, asked) = (domain_of(domain)?, read(attr, "attr")?);
            let (aws, is_rdm) = (&domain.aws, domain.flavor == Flavor::Rdm);
            if is_rdm {
                aws.cq_wait(asked.wait_obj)?;
            }
            let is_known =
                asked.format <= FI_CQ_FORMAT_TAGGED && (asked.wait_cond <= FI_CQ_COND_THRESHOLD || !is_rdm);
            ensure!(
                is_known && asked.flags & !FI_AFFINITY == 0,
                libc::EINVAL,
                "no such CQ format, condition or flag"
            );
            let [fi_cq_attr { size, format, .. }, shown] = aws.cq_open(domain.flavor, asked)?;
            let wait = WaitObject::new(asked.wait_obj)?;
            let queue = efa::Cq::create(&domain.pd.context, size, wait.notifier.clone())?;
            // It may be constant, unless something in it changes.
            if (shown.size, shown.format) != (asked.size, asked.format) {
                *attr = shown;
            }
            let bypass = (aws.is_strict && !is_rdm).then_some(format);
            let child = Child::new(domain, |state| {
                state.objects.cqs.insert(BoundCq {
                    queue,
                    eps: Vec::new(),
                    bypass,
                    err_data: CString::default(),
                })
            });
            let (has_threshold, hides_fd) =
                (aws.is_strict && asked.wait_cond == FI_CQ_COND_THRESHOLD, aws.hides_fd(asked.wait_obj));
            let words = match format {
                FI_CQ_FORMAT_TAGGED => 6,
                FI_CQ_FORMAT_DATA => 5,
                FI_CQ_FORMAT_MSG => 3,
                _ => 1,
            };
            let cq = Cq { child, wait, words, has_threshold, hides_fd, signalled: false.into() };
            Ok((fid_cq { fid: Cq::fid(context), ops: &OPS.0 }, cq))
        })
    })
}

unsafe extern "C" fn control(cq: *mut fid, command: c_int, arg: *mut u8) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let Cq { wait, hides_fd, .. } = body(cq)?;
        match command {
            FI_GETWAIT if *hides_fd => {
                Err(err!(libc::ENODATA, "fabric efa shows no descriptor while it uses shm"))
            }
            FI_GETWAITOBJ if *hides_fd => write(arg.cast(), FI_WAIT_UNSPEC),
            _ => control_wait(wait, command, arg),
        }
    })
}

/// The program's arrays, as a read fills them.
#[derive(Clone, Copy)]
struct Entries {
    buf: *mut u64,
    sources: *mut u64,
    /// Of one entry. Each format is the first words of the longest.
    words: usize,
    count: usize,
    read: usize,
}

impl Entries {
    /// # Safety
    /// `buf` has room for `count` entries of the CQ's format, and `sources`, unless NULL, for as many addresses.
    #[inline(always)]
    unsafe fn new(cq: &Cq, buf: *mut u64, count: usize, sources: *mut u64) -> Self {
        Self { buf, sources, words: cq.words, count, read: 0 }
    }
}

impl Reader for Entries {
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.read < self.count
    }

    #[inline(always)]
    fn put(&mut self, Completion { entry, src }: Completion) {
        assert!(self.has_room());
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } = entry;
        // SAFETY: the promise of `new`.
        unsafe {
            let at = self.buf.add(self.words * self.read);
            // Word by word, since a wider load would wait for the stores that have just made the entry.
            let put = |nth: usize, word: u64| at.add(nth).write_volatile(word);
            put(0, op_context as u64);
            if self.words >= 3 {
                put(1, flags);
                put(2, len as u64);
            }
            if self.words >= 5 {
                put(3, buf);
                put(4, data);
            }
            if self.words >= 6 {
                put(5, tag);
            }
            if !self.sources.is_null() {
                self.sources.add(self.read).write(src);
            }
        }
        self.read += 1;
    }
}

impl Cq {
    /// Makes progress, and gives what a read of no entries would.
    pub fn look(&self) -> isize {
        // SAFETY: nothing is written.
        let entries = unsafe { Entries::new(self, null_mut(), 0, null_mut()) };
        poll(&self.child, |state| self.read_fully(state, entries))
    }

    #[inline(always)]
    fn read(&self, state: &mut State, mut entries: Entries) -> isize {
        if !state.try_read(self.child.index, &mut entries) {
            // Built anew, so that the common case need not keep it in memory.
            return self.read_fully(state, Entries { ..entries });
        }
        state.yielding.note(entries.read > 0);
        if entries.read > 0 { entries.read as isize } else { -libc::EAGAIN as isize }
    }

    /// As `read`, whatever there is to do. Some entries may have been read already.
    #[inline(never)]
    fn read_fully(&self, state: &mut State, mut entries: Entries) -> isize {
        let index = self.child.index;
        let worked = state.progress(Waitable::Cq(index));
        if self.child.domain.is_tracked {
            state.note_look(Waitable::Cq(index));
        }
        let Objects { cqs, tracker, .. } = &mut state.objects;
        let BoundCq { queue, bypass, .. } = &mut cqs[index];
        while entries.has_room()
            && let Some((completion, _)) = queue.pop_if(|(_, failure)| failure.is_none())
        {
            match tracker {
                Some(tracker) => entries.put(tracker.reading(completion)),
                None => entries.put(completion),
            }
        }
        let result = match queue.front() {
            _ if entries.read > 0 => entries.read as isize,
            None => -libc::EAGAIN as isize,
            Some(_) if entries.count == 0 && bypass.is_some() => -libc::EAGAIN as isize,
            Some((_, Some(_))) => -FI_EAVAIL as isize,
            Some((_, None)) => 0,
        };
        state.yielding.note(worked || result > 0);
        result
    }
}

unsafe extern "C" fn cq_read(fid: *mut fid, buf: *mut u64, count: usize) -> isize {
    // SAFETY: the caller's pointers.
    unsafe {
        if let Some(cq) = try_body::<Cq>(fid).filter(|_| !buf.is_null())
            && let Some(mut state) = cq.child.try_data()
        {
            let (state_in, entries) = (&mut *state, Entries::new(cq, buf, count, null_mut()));
            let read = contain(
                #[inline(always)]
                move || Ok(cq.read(state_in, entries)),
            )
            .unwrap_or_else(report);
            if state.yielding.is_due() {
                drop(state);
                contain(|| {
                    yield_core(&cq.child);
                    Ok(0)
                })
                .unwrap_or_else(report);
            }
            return read;
        }
        readfrom(fid, buf, count, null_mut())
    }
}

#[inline(never)]
unsafe extern "C" fn readfrom(fid: *mut fid, buf: *mut u64, count: usize, sources: *mut u64) -> isize {
    // SAFETY: the caller's pointers.
    guard_count(
        #[inline(always)]
        || unsafe {
            let cq = body::<Cq>(fid)?;
            ensure!(count == 0 || !buf.is_null(), libc::EINVAL, "the buffer for entries is NULL");
            Ok(poll(
                &cq.child,
                #[inline(always)]
                |state| cq.read(state, Entries::new(cq, buf, count, sources)),
            ))
        },
    )
}

unsafe extern "C" fn sread(
    cq: *mut fid,
    buf: *mut u64,
    count: usize,
    condition: *const usize,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's pointers.
    unsafe { sreadfrom(cq, buf, count, null_mut(), condition, timeout) }
}

/// A threshold is a hint, which only a strict CQ heeds.
unsafe extern "C" fn sreadfrom(
    fid: *mut fid,
    buf: *mut u64,
    count: usize,
    sources: *mut u64,
    condition: *const usize,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's pointers.
    guard_count(|| unsafe {
        let (cq, deadline) = (body::<Cq>(fid)?, wait::deadline(timeout));
        cq.wait.check_can_block(libc::ENOSYS)?;
        let (index, again) = (cq.child.index, -libc::EAGAIN as isize);
        let (mut spin, mut taken) = (wait::Spin::default(), 0);
        let least = if cq.has_threshold && !condition.is_null() { count.min(*condition).max(1) } else { 1 };
        let mut read_more = || {
            let sources = if sources.is_null() { sources } else { sources.add(taken) };
            let read = readfrom(fid, buf.wrapping_add(cq.words * taken), count - taken, sources);
            taken += read.max(0) as usize;
            (if taken > 0 { taken as isize } else { read }, taken >= least || (read <= 0 && read != again))
        };
        loop {
            let (read, is_over) = read_more();
            if is_over {
                return Ok(read);
            }
            if cq.signalled.swap(false, Ordering::SeqCst) {
                return Ok(if read < 0 && cq.child.domain.aws.is_strict {
                    -libc::ECANCELED as isize
                } else {
                    read
                });
            }
            if wait::has_passed(deadline) {
                return Ok(read);
            }
            if spin.is_over() {
                let is_ready = |objects: &Objects| {
                    !objects.cqs[index].queue.is_empty() || cq.signalled.load(Ordering::SeqCst)
                };
                let seen = cq.child.data(|state| state.arm(Waitable::Cq(index), &cq.wait, is_ready));
                if seen.is_some_and(|seen| !cq.wait.sleep(seen, deadline)) {
                    return Ok(read_more().0);
                }
            }
        }
    })
}

unsafe extern "C" fn signal(cq: *mut fid) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let cq = unsafe { body::<Cq>(cq) }?;
        cq.wait.check_can_block(libc::EINVAL)?;
        cq.signalled.store(true, Ordering::SeqCst);
        cq.wait.notifier.notify();
        Ok(())
    })
}

unsafe extern "C" fn readerr(cq: *mut fid, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the caller's pointers. The entry is written only as far as its API version has it.
    guard_count(|| unsafe {
        let Cq { child, .. } = body::<Cq>(cq)?;
        ensure!(!out.is_null(), libc::EINVAL, "the buffer for the entry is NULL");
        let (api_version, is_strict) = (child.domain.fabric.api_version, child.domain.aws.is_strict);
        child.data(|state| {
            let cq = &mut state.objects.cqs[child.index];
            let Some((completion, Some(failure))) = cq.queue.pop_if(|(_, failure)| failure.is_some()) else {
                return Err(err!(libc::EAGAIN, "no error is waiting"));
            };
            let Completion { entry, src } =
                state.objects.tracker.as_mut().map_or(completion, |tracker| tracker.reading(completion));
            *out.cast() = entry;
            let prov_errno =
                if is_strict && failure.status.is_ok() { -failure.err } else { failure.status as c_int };
            ((*out).olen, (*out).err, (*out).prov_errno) = (failure.olen, failure.err, prov_errno);
            cq.err_data = CString::new(failure.words()).unwrap_or_default();
            let has_size = api_version >= version(1, 5);
            let size = if cq.err_data.is_empty() {
                // Programs that expect no more than the errno pass an entry that was never set.
                if is_strict && !(has_size && (*out).err_data_size > 0) {
                    (*out).err_data = null_mut();
                }
                0
            } else if has_size
                && (*out).err_data_size > 0
                && !(*out).err_data.is_null()
                && child.domain.aws.takes_err_data(
                    Span::from_raw(
                        (*out).err_data.cast(),
                        (*out).err_data_size.min(cq.err_data.count_bytes() + 1),
                    ),
                    (*out).err_data_size,
                )
            {
                copy_text(cq.err_data.to_bytes(), (*out).err_data.cast(), (*out).err_data_size)
            } else {
                // With a size, as on EFA, a program that reuses its entry passes our buffer back as its own.
                (*out).err_data = cq.err_data.as_ptr().cast_mut().cast();
                if is_strict { cq.err_data.count_bytes() + 1 } else { 0 }
            };
            if has_size {
                (*out).err_data_size = size;
            }
            if api_version >= version(1, 20) && cq.bypass.is_none() {
                *out.byte_add(CQ_ERR_SRC_ADDR).cast() = src;
            }
            Ok(1)
        })
    })
}

pub unsafe extern "C" fn strerror(
    cq: *mut fid,
    prov_errno: c_int,
    err_data: *const c_char,
    buf: *mut c_char,
    len: usize,
) -> *const c_char {
    let status = Status::from_number(prov_errno as u64).map_or(c"unknown status", Status::words);
    // SAFETY: the caller's pointers.
    unsafe {
        let words = if prov_errno == 0 || err_data.is_null() || *err_data == 0 {
            status
        } else {
            CStr::from_ptr(err_data)
        };
        // AWS's provider leaves the buffer be.
        let copies = !body::<Cq>(cq).is_ok_and(|cq| cq.child.domain.aws.is_strict);
        if copies && copy_text(words.to_bytes(), buf, len) > 0 { buf } else { words.as_ptr() }
    }
}
