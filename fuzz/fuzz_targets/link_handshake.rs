//! Bytes on a real control connection, at each step of its handshake and after it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| weft_link::fuzz::conversation(bytes));
