//! Managed memory on thread devices. One binary, so that it links once and can boot anywhere.

#![allow(unsafe_code)]

mod migration;
mod scans;
mod stress;
