//! Any bytes, as packets for flows that are under way.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softefa::fuzz(input));
