//! Named mappings.
