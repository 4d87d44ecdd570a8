//! The header that is installed is the one that the table gives.

use std::{env, fs};

const SAVED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/shmem_typed.h");
const GENERATED: &str = include_str!(concat!(env!("OUT_DIR"), "/shmem_typed.h"));

#[test]
fn the_typed_header_is_up_to_date() {
    if env::var_os("UVM_WRITE_HEADER").is_some() {
        fs::write(SAVED, GENERATED).unwrap();
    }
    assert!(fs::read_to_string(SAVED).unwrap() == GENERATED, "run `make header`");
}
