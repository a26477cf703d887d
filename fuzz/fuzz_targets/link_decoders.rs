//! Addresses, names, and the frames of a control connection.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| weft_link::fuzz::decoders(bytes));
