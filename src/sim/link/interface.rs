//! What the links ask of the adapter.

use super::fragment::{Fragment, FragmentFlags, Origin, WqeRange};
use crate::os::{Span, View, sys};
use crate::sim::keys::Pin;
use crate::sim::work::{Addr, Message, Placement, Status, Stream};

/// Why a link is being run.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// The program has just posted, and may post more.
    Post,
    Poll,
    /// The program is not calling, so the service thread is.
    Away,
}

/// Takes the sends that arrive at a queue pair.
pub trait Recipient {
    /// A whole send. The status goes back to its sender.
    fn send(&mut self, from: &Origin, fragment: &Fragment, data: View) -> Status;
    /// Asks where a large send should go, given its first fragment. `placed` must follow.
    fn place_send(&mut self, from: &Origin, fragment: &Fragment, data: View) -> Option<Placement>;
    fn placed(&mut self, placement: Placement, total: usize, status: Status);
    /// A large send that had no placement will never be whole.
    fn aborted(&mut self, from: &Origin, fragment: &Fragment, start: View);
}

/// Takes whole sends where they lie, in the common case that the program is there to be shown them.
pub trait FastRecipient {
    /// Whether whole sends from there may be given to `take`.
    fn takes_directly(&self, from: &Origin) -> bool;
    /// Call before the first `take` of a poll. True if that send is probably an answer, and not part of a stream.
    fn begin(&mut self, _takes_line_early: bool) -> bool {
        false
    }
    /// Counts the send too. False if it has to go to `Recipient::send` after all.
    /// It may call `accept` once it is sure to take it.
    fn take(&mut self, message: Message, accept: impl FnOnce()) -> bool;
    /// Call after `take`. If not, the sender's next may as well wait where it is, for the next poll.
    fn takes_more(&self) -> bool {
        true
    }
}

/// The target's half of a queue pair, for the length of one poll.
pub trait Responder: Recipient + FastRecipient {
    fn addr(&self) -> Addr;
    /// Whether the queue pair is in a state that receives.
    fn is_receiving(&self) -> bool;
    /// Whether the program is polling. If not, this is the service thread, and the program runs beside it.
    fn is_polled(&self) -> bool;
    /// Whether the program is polling from its only thread, so that what is mapped stays so until the poll returns.
    fn is_alone(&self) -> bool {
        self.is_polled() && sys::is_only_thread()
    }
    /// Whether a write with immediate data uses up a receive, and so may be refused.
    fn uses_receives(&self) -> bool;
    fn stream_opened(&mut self, from: &Origin);
    fn stream_closed(&mut self, stream: Stream);

    /// Checks a fragment of RDMA against the whole of its work request, and gives the fragment's memory.
    fn open(&mut self, from: &Origin, fragment: &Fragment) -> Result<Pinned, Status>;
    /// Call when an opened fragment's bytes have moved. It counts them, and goes on to `notify`.
    fn finish(&mut self, from: &Origin, fragment: &Fragment) -> Status;
    /// Gives the program the immediate data of a write that has landed, if it has any.
    fn notify(&mut self, from: &Origin, fragment: &Fragment) -> Status;

    /// Answers a management datagram from another host.
    fn manage(&mut self, request: &[u8; 256]) -> Option<[u8; 256]>;
}

/// Memory that a fragment may touch, for as long as this lives.
pub struct Pinned {
    pub span: Span<'static>,
    /// `None` for RDMA of no bytes.
    pub pin: Option<Pin>,
}

impl Pinned {
    /// Whether the memory can be copied with no guard against its having been unmapped.
    pub fn stays_mapped(&self) -> bool {
        self.pin.as_ref().is_none_or(|pin| pin.region().stays_mapped)
    }

    /// The memory of `next`, which comes from the same origin as the fragment that was `opened`, if this pin can
    /// hold it too. A pin of its own would cost four atomic instructions.
    #[inline]
    pub fn extend(&self, opened: &Fragment, next: &Fragment) -> Option<Span<'static>> {
        let pin =
            self.pin.as_ref().filter(|_| next.flags.contains(opened.flags & FragmentFlags::NO_AH_CHECK))?;
        Some(pin.reach(next.remote, next.total, next.op.remote_right())?.slice(next.offset, next.len))
    }
}

/// The buffers of the requester's WQEs, for a link that keeps no copy and asks again for what it sends again.
pub trait Buffers {
    fn fetch(&mut self, range: WqeRange, room: Room) -> Status;
    /// Stores what a read brought.
    fn store(&mut self, range: WqeRange, data: View) -> Status;
}

/// The place for a payload in an outgoing packet.
pub struct Room<'a> {
    pub span: Span<'a>,
    /// Payloads that the kernel reads where they lie, each with the offset in the link's own buffer at which
    /// it belongs. `None` if the packet is to be encrypted, which happens in place.
    pub gathered: Option<&'a mut Vec<(usize, Span<'static>)>>,
    /// Where `span` ends in the link's buffer.
    pub end: &'a mut usize,
}

impl Room<'_> {
    pub fn would_gather(&self, len: usize) -> bool {
        /// Less than this is quicker to copy.
        const WORTH_GATHERING: usize = 2048;
        self.gathered.is_some() && len >= WORTH_GATHERING
    }

    /// Has the kernel take the payload's last bytes from where they lie, before the link returns.
    pub fn gather(self, span: Span<'static>) {
        span.prefetch();
        *self.end -= span.len();
        self.gathered.expect("the room would gather").push((*self.end, span));
    }
}
