//! Weft's TCP provider.
