//! Weft's libibverbs provider.
