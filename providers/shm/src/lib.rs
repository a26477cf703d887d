//! Weft's shared-memory provider.
