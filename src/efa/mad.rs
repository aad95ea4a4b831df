//! Management channels.
