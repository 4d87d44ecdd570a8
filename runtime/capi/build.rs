//! Sets how the shared library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libuvm.so.{}",
        env!("CARGO_PKG_VERSION_MAJOR")
    );
    // The fault service runs for the life of the process, so `dlclose` must leave its code alone.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
