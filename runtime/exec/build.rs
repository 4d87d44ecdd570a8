//! Sets how the library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The `uvm` command carries a copy of the library, and has debug information of its own.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--strip-debug");
    // The library hands out its own functions, even if another that is preloaded has their names.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
