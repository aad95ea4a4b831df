//! The device's side of the rings that a program posts to and polls with no call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use slab::Slab;
use zerocopy::IntoBytes;

use super::format::{self, Cqe, RecvEntry};
use crate::efa::{Context, Doorbells, Var};
use crate::error::Result;
use crate::os::{Buffer, Span};
use crate::verbs::cq::Cq;
use crate::verbs::qp::{Qp, wqe_size};

const ALIGNMENT: usize = 128;
/// In a CQ's doorbell, above the count of entries polled: the count of events read, in two bits.
const EVENTS_READ_SHIFT: u32 = 29;

/// The page that holds a process's doorbells on one device. It has room for all the QPs and CQs that there can be.
pub struct Page {
    var: Var,
    used: Mutex<Slab<()>>,
}

impl Page {
    pub fn alloc(context: &Context) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { var: Arc::new(Doorbells::open(context)?).alloc(true)?, used: Mutex::default() }))
    }
}

/// What a program is told of a ring.
#[derive(Clone, Copy)]
pub struct Layout {
    pub buffer: u64,
    pub entry_size: usize,
    pub entries: usize,
    pub doorbell: u64,
}

struct Ring {
    memory: Buffer,
    entry_size: usize,
    entries: usize,
    /// How many entries the device has taken, or written.
    count: u32,
    page: Arc<Page>,
    slot: usize,
}

impl Ring {
    fn new(page: &Arc<Page>, entry_size: usize, entries: usize) -> Self {
        let (memory, slot) = (Buffer::new(entry_size * entries + ALIGNMENT), page.used.lock().insert(()));
        let mut ring = Self { memory, entry_size, entries, count: 0, page: page.clone(), slot };
        ring.rewind();
        ring
    }

    fn rewind(&mut self) {
        self.count = 0;
        self.doorbell().store(0, Ordering::SeqCst);
    }

    fn entry(&self, count: u32) -> Span<'_> {
        let (memory, index) = (self.memory.span(), count as usize % self.entries);
        memory.slice(memory.as_ptr().align_offset(ALIGNMENT) + index * self.entry_size, self.entry_size)
    }

    fn doorbell(&self) -> &AtomicU32 {
        self.page.var.page().atomic(size_of::<u32>() * self.slot)
    }

    /// How many entries of a work queue have been rung for and not taken. A doorbell counts in 16 bits.
    fn waiting(&self) -> u32 {
        // Acquire: the entries that the program wrote before it rang.
        (self.doorbell().load(Ordering::Acquire).wrapping_sub(self.count) & 0xffff).min(self.entries as u32)
    }

    fn layout(&self) -> Layout {
        let Self { entry_size, entries, .. } = *self;
        Layout {
            buffer: self.entry(0).addr(),
            entry_size,
            entries,
            doorbell: self.doorbell().as_ptr() as u64,
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.page.used.lock().remove(self.slot);
    }
}

pub struct WorkRings {
    qp: Arc<Qp>,
    send: Ring,
    recv: Ring,
}

impl WorkRings {
    pub fn new(page: &Arc<Page>, qp: Arc<Qp>) -> Self {
        let descriptors = (qp.cap.max_recv_wr * qp.cap.max_recv_sge.max(1)).next_power_of_two();
        let send = Ring::new(page, wqe_size(qp.writes_inline), qp.cap.max_send_wr as usize);
        Self { send, recv: Ring::new(page, size_of::<RecvEntry>(), descriptors as usize), qp }
    }

    pub fn layouts(&self) -> Vec<Layout> {
        vec![self.send.layout(), self.recv.layout()]
    }

    pub fn rewind(&mut self) {
        self.send.rewind();
        self.recv.rewind();
    }

    /// Posts what has been rung for, as far as the QP takes it. True if there was any.
    pub fn take(&mut self) -> bool {
        let (Self { qp, send, recv }, mut sges) = (self, Vec::new());
        // Sends are counted first and taken last, so that a reply finds the receive that was posted before its request.
        let (sends, before) = (send.waiting(), (send.count, recv.count));
        for _ in 0..recv.waiting() {
            let entry: RecvEntry = recv.entry(recv.count.wrapping_add(sges.len() as u32)).view().read(0);
            sges.push(entry.sge());
            if entry.is_last() {
                if qp.post_recv(entry.req_id.into(), &sges).is_err() {
                    break;
                }
                recv.count = recv.count.wrapping_add(sges.drain(..).len() as u32);
            }
        }
        for _ in 0..sends {
            if qp.post_send(vec![format::request(qp, send.entry(send.count).view())]).is_err() {
                break;
            }
            send.count = send.count.wrapping_add(1);
        }
        (send.count, recv.count) != before
    }
}

pub struct CqRing {
    cq: Arc<Cq>,
    ring: Ring,
    /// False for a program from before CQs had doorbells.
    is_rung: bool,
    events_sent: u32,
}

impl CqRing {
    pub fn new(page: &Arc<Page>, cq: Arc<Cq>, is_rung: bool) -> Self {
        Self { ring: Ring::new(page, size_of::<Cqe>(), cq.size), cq, is_rung, events_sent: 0 }
    }

    pub fn layouts(&self) -> Vec<Layout> {
        vec![self.ring.layout()]
    }

    /// Writes the completions that there is room for. True if there were any.
    pub fn fill(&mut self) -> bool {
        let Self { cq, ring, is_rung, events_sent } = self;
        let doorbell = ring.doorbell().load(Ordering::Acquire);
        let unpolled = if *is_rung { ring.count.wrapping_sub(doorbell) as usize & 0xffff } else { 0 };
        let written = cq.poll(ring.entries.saturating_sub(unpolled), |_, completion| {
            let (entry, is_even_lap) = (ring.entry(ring.count), ring.count as usize & ring.entries == 0);
            let cqe = Cqe::new(completion, is_even_lap);
            let (first, rest) = cqe.as_bytes().split_first_chunk().expect("a CQE has several words");
            entry.skip(first.len()).write(rest.into());
            // Release: the rest of the entry, and the bytes that it tells of. The phase is in this word.
            entry.atomic::<AtomicU32>(0).store(u32::from_ne_bytes(*first), Ordering::Release);
            ring.count = ring.count.wrapping_add(1);
        });
        let written = written.unwrap_or(0);
        // The bit that arms a CQ may be overwritten before it is seen. So it counts as armed once its last event has been read.
        if *is_rung
            && unpolled + written > 0
            && (doorbell >> EVENTS_READ_SHIFT).wrapping_sub(*events_sent) & 3 == 0
        {
            *events_sent = events_sent.wrapping_add(1);
            cq.send_event();
        }
        written > 0
    }
}
