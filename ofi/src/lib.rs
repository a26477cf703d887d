//! Weft as a libfabric provider.
