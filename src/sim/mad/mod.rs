//! Management datagrams, and the agents that answer them.
