//! Tickets, which tie a completion to the tracked operation that it ends.

/// Names an operation in flight. 0 is none.
pub type Ticket = u32;

/// A ticket as completion flags.
pub fn stamp(ticket: Ticket) -> u64 {
    u64::from(ticket) << 32
}

pub fn ticket_of(flags: u64) -> Ticket {
    (flags >> 32) as Ticket
}
