//! The memory of a process's simulated GPUs: what is allocated, mapped and registered, and where.

mod pages;
mod ranges;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::context::Context;
use crate::error::{Context as _, Result};
use crate::os::fork::Process;
use crate::os::gpu::{AddressSpace, GRANULE, HEAP_BYTES};
use crate::os::{Span, overlap};
use crate::sim::Misuse;
use pages::Heap;
pub use pages::{Export, Pages};
use ranges::Ranges;

/// Allocations up to this size share granules, at this alignment.
const LARGEST_PACKED: u64 = GRANULE / 2;
const ALIGNMENT: u64 = 256;

static MEMORY: OnceLock<Result<(Process, Mutex<Memory>)>> = OnceLock::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Allocated,
    /// From another process's IPC handle.
    Opened,
    /// A segment of virtual memory, with the handle that was mapped there.
    Mapped {
        handle: u64,
        is_accessible: bool,
    },
}

#[derive(Clone)]
pub struct Allocation {
    pub range: Range<u64>,
    pub origin: Origin,
    /// Never used again.
    pub id: u64,
    pub pages: Arc<Pages>,
    /// The device pointers that `pages` stand behind, which may be more than its own.
    pub backed: Range<u64>,
}

pub struct Memory {
    heap: Arc<Heap>,
    /// By start.
    allocations: BTreeMap<u64, Allocation>,
    /// The granules that small allocations share, with the room left in each.
    packed: Vec<(Arc<Pages>, Ranges)>,
    unreserved: Ranges,
    /// The ends of the ranges reserved for virtual memory, by their starts.
    reserved: BTreeMap<u64, u64>,
    registered: Slab<(Range<u64>, Arc<Context>)>,
    last_id: u64,
}

/// Keeps a range's pages from being used again, whether or not the program frees it.
pub struct Pin {
    pub view: Span<'static>,
    _pages: Vec<Arc<Pages>>,
    registration: Option<usize>,
}

impl Memory {
    /// As with CUDA, a process that has it cannot pass it to a forked child.
    pub fn lock() -> Result<MutexGuard<'static, Self>> {
        let make = || AddressSpace::make().map(|space| (Process::current(), Mutex::new(Self::new(space))));
        let (process, memory) = MEMORY.get_or_init(make).as_ref().map_err(Clone::clone)?;
        process.check().map(|()| memory.lock())
    }

    fn new(space: &'static AddressSpace) -> Self {
        let (allocations, packed, reserved, registered, last_id) = Default::default();
        let unreserved = Ranges::new(space.start + HEAP_BYTES as u64..space.end());
        Self { heap: Heap::new(space), allocations, packed, unreserved, reserved, registered, last_id }
    }

    /// Free and total, which all the process's GPUs share.
    pub fn bytes(&self) -> (u64, u64) {
        (self.heap.free.lock().free_bytes(), HEAP_BYTES as u64)
    }

    fn add(&mut self, range: Range<u64>, origin: Origin, pages: Arc<Pages>, backed: Range<u64>) -> u64 {
        self.last_id += 1;
        let start = range.start;
        self.allocations.insert(start, Allocation { range, origin, id: self.last_id, pages, backed });
        start
    }

    pub fn create(&self, gpu: u8, len: u64) -> Result<Arc<Pages>> {
        self.heap.take(gpu, len)
    }

    pub fn allocate(&mut self, gpu: u8, len: u64) -> Result<u64> {
        let (pages, offset) =
            if len <= LARGEST_PACKED { self.pack(gpu, len)? } else { (self.create(gpu, len)?, 0) };
        let start = self.heap.space.start + pages.offsets.start;
        let backed = start..start + pages.len();
        Ok(self.add(start + offset..start + offset + len, Origin::Allocated, pages, backed))
    }

    fn pack(&mut self, gpu: u8, len: u64) -> Result<(Arc<Pages>, u64)> {
        loop {
            let mut granules = self.packed.iter_mut().filter(|(pages, _)| pages.gpu == gpu);
            let take = |(pages, room): &mut (Arc<Pages>, Ranges)| {
                Some((pages.clone(), room.take(len.next_multiple_of(ALIGNMENT), 1)?.start))
            };
            match granules.find_map(take) {
                Some(found) => return Ok(found),
                None => self.packed.push((self.create(gpu, GRANULE)?, Ranges::new(0..GRANULE))),
            }
        }
    }

    pub fn free(&mut self, addr: u64) -> Result<()> {
        let Allocation { range, pages, backed, .. } =
            self.remove(addr, |origin| origin == Origin::Allocated)?;
        if let Some(index) = self.packed.iter().position(|(granule, _)| Arc::ptr_eq(granule, &pages)) {
            let room = &mut self.packed[index].1;
            room.give_back(
                range.start - backed.start..(range.end - backed.start).next_multiple_of(ALIGNMENT),
            );
            if room.free_bytes() == GRANULE {
                self.packed.remove(index);
            }
        }
        Ok(())
    }

    fn remove(&mut self, addr: u64, is_right: impl Fn(Origin) -> bool) -> Result<Allocation> {
        let is_there = self.allocations.get(&addr).is_some_and(|found| is_right(found.origin));
        let removed = is_there.then(|| self.allocations.remove(&addr)).flatten();
        let removed =
            removed.ok_or_else(|| err!(libc::EINVAL, "{addr:#x} is not the start of such an allocation"))?;
        // An MR that was rounded to pages covers neighbours, which may go. So only the last allocation under it counts.
        let is_orphan = |range| overlap(range, &removed.range) && self.within(range.clone()).next().is_none();
        if let Some((_, (_, context))) = self.registered.iter().find(|(_, (range, _))| is_orphan(range)) {
            context.misuse(Misuse {
                operation: &format_args!("the freeing of {} bytes of device memory at {addr:#x}", removed.range.end - addr),
                qpn: None, posted: None,
                rule: "it is still registered, so operations in flight, and any with its key, reach memory that is gone",
                remedy: "read the completions, and close the memory region, before freeing it",
            });
        }
        Ok(removed)
    }

    /// Those that overlap a range, from the last down.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = &Allocation> {
        let below = self.allocations.range(..range.end).rev().map(|(_, allocation)| allocation);
        below.take_while(move |allocation| allocation.range.end > range.start)
    }

    pub fn find(&self, addr: u64) -> Option<&Allocation> {
        self.within(addr..addr.saturating_add(1)).next()
    }

    /// The pages behind a range, if there are some behind all of it, and it starts in or just before an allocation.
    fn backing(&self, range: Range<u64>) -> Result<Vec<Arc<Pages>>> {
        let (mut pages, mut missing) = (Vec::new(), range.clone());
        for allocation in self.within(range.clone()) {
            if allocation.backed.contains(&(missing.end - 1)) && !missing.is_empty() {
                missing.end = allocation.backed.start;
                pages.push(allocation.pages.clone());
            }
        }
        let len = range.end - range.start;
        ensure!(
            missing.is_empty() && len > 0,
            libc::EFAULT,
            "{len} bytes at {:#x} are not all device memory",
            range.start
        );
        Ok(pages)
    }

    /// For a copy by CUDA, which has to stay within one allocation, or within neighbouring segments.
    pub fn view(&self, addr: u64, len: usize) -> Result<Span<'static>> {
        let mut left = addr.saturating_add(len as u64);
        for Allocation { range, origin, .. } in self.within(addr..left) {
            let is_usable = if let Origin::Mapped { is_accessible, .. } = origin {
                *is_accessible
            } else {
                range.start <= addr
            };
            left = if is_usable && range.end >= left { range.start } else { left };
        }
        let view = self.heap.space.view(addr, len).filter(|_| left <= addr);
        view.ok_or_else(|| {
            err!(libc::EINVAL, "{len} bytes at {addr:#x} are not within accessible device memory")
        })
    }

    /// `context` is the device that registers it, if one does.
    pub fn pin(&mut self, addr: u64, len: usize, context: Option<&Arc<Context>>) -> Result<Pin> {
        let range = addr..addr.saturating_add(len as u64);
        let _pages = self.backing(range.clone())?;
        let view = self.heap.space.view(addr, len).expect("device memory lies in the address space");
        Ok(Pin {
            view,
            _pages,
            registration: context.map(|context| self.registered.insert((range, context.clone()))),
        })
    }

    pub fn reserve(&mut self, len: u64, align: u64) -> Result<u64> {
        let range = self.unreserved.take(len, align.max(GRANULE));
        let range =
            range.ok_or_else(|| err!(libc::ENOMEM, "there are no {len} bytes of device addresses left"))?;
        self.reserved.insert(range.start, range.end);
        Ok(range.start)
    }

    pub fn unreserve(&mut self, range: Range<u64>) -> Result<()> {
        let is_unused = self.reserved.get(&range.start) == Some(&range.end)
            && self.within(range.clone()).next().is_none();
        ensure!(is_unused, libc::EINVAL, "{range:#x?} is not one whole reserved range with nothing mapped");
        self.reserved.remove(&range.start);
        self.unreserved.give_back(range);
        Ok(())
    }

    /// Maps the start of some pages into a reserved range.
    pub fn map(&mut self, range: Range<u64>, pages: Arc<Pages>, handle: u64) -> Result<()> {
        let is_reserved =
            self.reserved.range(..=range.start).next_back().is_some_and(|(_, end)| range.end <= *end);
        let fits = range.end - range.start <= pages.len() && self.within(range.clone()).next().is_none();
        ensure!(
            is_reserved && fits,
            libc::EINVAL,
            "{range:#x?} is not reserved and free, or is longer than the memory"
        );
        self.show(&range, Some(&pages))?;
        self.add(range.clone(), Origin::Mapped { handle, is_accessible: false }, pages, range);
        Ok(())
    }

    fn show(&self, range: &Range<u64>, pages: Option<&Pages>) -> Result<()> {
        let file = pages.map(|pages| (pages.file(), pages.offsets.start));
        self.heap
            .space
            .map(range.start, (range.end - range.start) as usize, file)
            .context("cannot map device memory")
    }

    /// The starts of the segments that make up a range exactly.
    fn segments(&self, range: Range<u64>) -> Result<Vec<u64>> {
        let is_segment = |found: &&Allocation| {
            matches!(found.origin, Origin::Mapped { .. })
                && found.range.start >= range.start
                && found.range.end <= range.end
        };
        let segments =
            Vec::from_iter(self.within(range.clone()).filter(is_segment).map(|found| &found.range));
        let len: u64 = segments.iter().map(|segment| segment.end - segment.start).sum();
        ensure!(
            len == range.end - range.start,
            libc::EINVAL,
            "{range:#x?} is not made of whole mapped segments"
        );
        Ok(segments.iter().map(|segment| segment.start).collect())
    }

    pub fn unmap(&mut self, range: Range<u64>) -> Result<()> {
        self.segments(range.clone())?
            .into_iter()
            .try_for_each(|start| self.remove(start, |_| true).map(drop))?;
        self.show(&range, None)
    }

    pub fn set_access(&mut self, range: Range<u64>, is_allowed: bool) -> Result<()> {
        for start in self.segments(range)? {
            if let Some(Allocation { origin: Origin::Mapped { is_accessible, .. }, .. }) =
                self.allocations.get_mut(&start)
            {
                *is_accessible = is_allowed;
            }
        }
        Ok(())
    }

    pub fn export_allocation(&self, addr: u64) -> Result<Export> {
        let found = self.find(addr).filter(|found| found.origin == Origin::Allocated);
        let Allocation { range, pages, backed, .. } =
            found.ok_or_else(|| err!(libc::EINVAL, "{addr:#x} is not from cudaMalloc"))?;
        pages.export(range.start - backed.start..range.end - backed.start)
    }

    pub fn open(&mut self, export: &Export) -> Result<u64> {
        let pages = export.open()?;
        ensure!(
            export.start < export.end && export.end <= pages.len(),
            libc::EINVAL,
            "the handle is damaged"
        );
        let start = self.reserve(pages.len(), GRANULE)?;
        let backed = start..start + pages.len();
        self.show(&backed, Some(&pages)).or_else(|error| self.unreserve(backed.clone()).and(Err(error)))?;
        Ok(self.add(start + export.start..start + export.end, Origin::Opened, pages, backed))
    }

    pub fn close(&mut self, addr: u64) -> Result<()> {
        let backed = self.remove(addr, |origin| origin == Origin::Opened)?.backed;
        self.show(&backed, None).and_then(|()| self.unreserve(backed))
    }

    pub fn export_dmabuf(&self, range: Range<u64>) -> Result<Export> {
        self.backing(range.clone()).map_err(|error| err!(libc::EINVAL, "{error}"))?[0].export(range)
    }
}

/// The device pointer of a range of a dmabuf.
pub fn dmabuf_address(file: BorrowedFd, offset: u64, len: usize) -> Result<u64> {
    let export = Export::from_file(file)?;
    ensure!(
        export.pid == std::process::id(),
        libc::EOPNOTSUPP,
        "a dmabuf works only in the process that exported it"
    );
    let start = export.start.saturating_add(offset);
    ensure!(
        start.saturating_add(len as u64) <= export.end,
        libc::EINVAL,
        "{len} bytes at {offset} lie beyond the dmabuf"
    );
    Ok(start)
}

impl Drop for Pin {
    fn drop(&mut self) {
        // The context is dropped once the lock is free.
        let _registration =
            self.registration.and_then(|index| Some(Memory::lock().ok()?.registered.remove(index)));
    }
}
