//! The manual's Rust examples run, and their assertions hold.

#![allow(unsafe_code, unused_variables)]

use uvm_runtime::{MIB, Managed, Runtime, Stream};

type Outcome = Result<(), Box<dyn std::error::Error>>;

macro_rules! examples_of {
    ($page:literal) => {
        concat!(env!("OUT_DIR"), "/", $page, ".rs")
    };
}

/// What the other pages take over from the guide: `rt`, `stream`, `x` and `y`.
fn as_in_the_guide() -> uvm_runtime::Result<(Runtime, Stream, Managed<f32>, Managed<f32>)> {
    let rt = Runtime::builder().thread_device(8 * MIB).build()?;
    let (x, y) = (rt.alloc_with(1 << 22, |i| (i % 3) as f32)?, rt.zeroed(1 << 22)?);
    Ok((rt.clone(), rt.stream(0)?, x, y))
}

#[test]
fn guide() -> Outcome {
    include!(examples_of!("guide"));
    Ok(())
}

#[test]
fn prefetch() -> Outcome {
    let (rt, stream, x, y) = as_in_the_guide()?;
    include!(examples_of!("prefetch"));
    Ok(())
}

#[test]
fn force_host() -> Outcome {
    let (rt, stream, ..) = as_in_the_guide()?;
    include!(examples_of!("force-host"));
    Ok(())
}

#[test]
fn termination() -> Outcome {
    let (_, stream, x, _) = as_in_the_guide()?;
    include!(examples_of!("termination"));
    Ok(())
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn cuda_with_nvrtc() -> Outcome {
    include!(examples_of!("cuda"));
    Ok(())
}
