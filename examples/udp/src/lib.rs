//! An example Weft provider, over plain UDP.
