//! The C interface of uvm.
