//! Addresses in the space for memory that processes share.
