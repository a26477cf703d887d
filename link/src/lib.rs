//! How Weft's peers meet, authenticate and notice each other's death.
