//! What the command's own tests cannot arrange: damaged data, and input of several windows.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::NamedTempFile;
use uvm_runtime::{CHUNK_SIZE, MIB};

use super::*;

fn runtime() -> Runtime {
    Runtime::builder().thread_device(16 * MIB).build().unwrap()
}

fn file(contents: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    file.as_file().write_all_at(contents, 0).unwrap();
    file
}

#[test]
fn every_workload_notices_one_damaged_bit() {
    // In a process of its own, a workload's first buffer is at the start of the space.
    uvm_tests::Child::new().check(|| {
        let (input, graph) = (file(b"\n is the first byte"), Graph::to_rank(MIB).unwrap());
        let text = || Text::open(input.path()).unwrap();
        type Workload<'a> = &'a dyn Fn(&Demo<'_>) -> Result<Outcome>;
        let workloads: [(&str, u64, Workload<'_>); 8] = [
            ("saxpy", 7, &|demo| saxpy(demo, MIB)),
            ("stencil", 7, &|demo| stencil(demo, MIB)),
            ("list", 7, &|demo| list(demo, MIB)),
            ("pingpong", 7, &|demo| pingpong(demo, MIB)),
            ("pagerank", 0, &|demo| pagerank(demo, &graph)),
            ("bfs", 0, &|demo| bfs(demo, &graph)),
            ("lines", 0, &|demo| lines(demo, text())),
            ("search", 0, &|demo| search(demo, text(), b"\n is")),
        ];
        let memory = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        for (name, offset, workload) in workloads {
            for damaging in [false, true] {
                let (runtime, pending) = (runtime(), Cell::new(damaging));
                let damage = |doing: &str| {
                    if doing.starts_with("running") && pending.take() {
                        let (address, mut byte) = (runtime.addresses().start as u64 + offset, [0]);
                        memory.read_exact_at(&mut byte, address).unwrap();
                        memory.write_all_at(&[byte[0] ^ 1], address).unwrap();
                    }
                };
                let outcome = workload(&Demo::new(&runtime, &damage).unwrap()).unwrap();
                assert_eq!(outcome.verified, !damaging, "{name}");
            }
        }
    });
}

#[test]
fn lines_are_counted_once_across_windows() {
    let runtime = runtime();
    let demo = Demo::new(&runtime, &|_| ()).unwrap();
    for (len, window) in [(9, 3), (10, 3), (2 * CHUNK_SIZE + 1, CHUNK_SIZE)] {
        let input = file(&vec![b'\n'; len]);
        let outcome = lines(&demo, Text::open(input.path()).unwrap().with_window(window)).unwrap();
        assert_eq!((outcome.result, outcome.size, outcome.verified), (len.into(), len, true));
    }
}

#[test]
fn needles_are_found_across_windows() {
    let (runtime, alphabet) = (runtime(), b"abcdefghijklm");
    let (demo, input) = (Demo::new(&runtime, &|_| ()).unwrap(), file(alphabet));
    for window in [1, 4, 5] {
        let present = alphabet.windows(4).enumerate().map(|(at, needle)| (needle, Some(at)));
        for (needle, at) in present.chain([(&b"lmab"[..], None)]) {
            let text = Text::open(input.path()).unwrap().with_window(window);
            let outcome = search(&demo, text, needle).unwrap();
            assert_eq!((outcome.result, outcome.verified), (at.into(), true));
        }
    }
}
