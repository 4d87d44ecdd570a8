//! The routines that `build` makes from `routines.txt`.

// They have OpenSHMEM's parameters and names, and only pass the crate's contract on.
#![allow(non_snake_case, unused_variables, unsafe_op_in_unsafe_fn)]

use std::ffi::{
    c_char, c_double, c_float, c_int, c_long, c_longlong, c_schar, c_short, c_uchar, c_uint,
    c_ulong, c_ulonglong, c_ushort,
};
use std::ptr;

use uvm_team::{Context, Team, Update};

use crate::active;
use crate::atomic::{self, Word};
use crate::collective::{self, Gather, Scan};
use crate::fold::{self, Complex, LongDouble};
use crate::outcome::{or_abort, status_on};
use crate::rma::{self, Shape};
use crate::signal;
use crate::wait::Patience::{Test, WaitUntil};
use crate::wait::{self, Against};

include!(concat!(env!("OUT_DIR"), "/typed.rs"));
