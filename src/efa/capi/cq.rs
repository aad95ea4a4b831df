//! Completion queues and channels.
