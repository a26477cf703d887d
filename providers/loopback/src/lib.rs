//! Weft's in-process reference provider.
