//! Makes the typed routines and their header from `routines.txt`.

mod header;
mod rust;
mod table;

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let families = table::parse(include_str!("../routines.txt"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("typed.rs"), rust::functions(&families))?;
    fs::write(out.join("shmem_typed.h"), header::declarations(&families))?;

    println!("cargo::rerun-if-changed=src/long_double.c");
    cc::Build::new().file("src/long_double.c").compile("uvm_long_double");
    Ok(())
}
