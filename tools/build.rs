//! Builds the library that `uvm exec` preloads, so that the command can carry it.
//!
//! `cargo install` installs only programs, and stable cargo cannot depend on another crate's shared
//! library. So this runs cargo again, with a build directory of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    // All configurations of this crate share it.
    let directory = PathBuf::from(variable("OUT_DIR")).join("../../uvm-exec-library");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--package", "uvm-exec", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .arg("--target-dir")
        .arg(&directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "the library of `uvm exec` did not build");

    let library = directory.join(target).join(profile).join("libuvm_exec.so");
    println!("cargo::rustc-env=PRELOADED_LIBRARY={}", library.display());
    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo lists the sources");
    let sources = rule.split_once(": ").expect("it is a rule for make").1.replace("\\ ", "\0");
    for source in sources.split_whitespace().chain(["../Cargo.lock"]) {
        println!("cargo::rerun-if-changed={}", Path::new(&source.replace('\0', " ")).display());
    }
}
