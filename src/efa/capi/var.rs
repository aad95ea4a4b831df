//! Doorbell pages.
