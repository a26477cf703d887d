//! Weft's development tasks.
