//! Conformance suites and a fault wrapper for Weft providers.
