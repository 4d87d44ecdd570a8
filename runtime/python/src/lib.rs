//! The Python interface of uvm.
