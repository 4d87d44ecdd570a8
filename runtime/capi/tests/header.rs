//! The committed header is the one that the source generates.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let path = root.join("include/uvm.h");
    if env::var_os("UVM_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let current = fs::read(&path).unwrap() == generated;
    assert!(current, "{} is out of date: run `make header`", path.display());
}
