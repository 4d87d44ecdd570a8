//! From addresses in a trace to lines of the program.
//!
//! The line that matters is the innermost that the programmer wrote. So the frames of the standard
//! libraries, of dependencies and of uvm are passed over, inlined or not.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Index;
use std::path::Path;

use addr2line::{Loader, gimli};
use cpp_demangle::{DemangleOptions, Symbol};
use uvm_runtime::internal;
use uvm_runtime::internal::trace::Caller;
use uvm_runtime::internal::trace::record::{Fault, Module};

use super::unwind::Image;

/// Parts of the paths of source files that are not the programmer's.
const LIBRARY_FILES: [&str; 18] = [
    "/rustc/",
    "/rust/deps/",
    "/rustlib/src/",
    "/registry/src/",
    "/usr/include/",
    "/usr/lib/",
    "/include/c++/",
    "/uvm/src/gang.rs",
    "/uvm/src/sys/",
    "/runtime/src/buffer/",
    "/runtime/src/kernel/",
    "/runtime/src/stream/",
    "/runtime/src/team/",
    "/runtime/capi/src/",
    "/runtime/python/src/",
    "/runtime/shmem/src/",
    "/runtime/team/src/",
    "/uvm/src/trace/",
];
/// How the names of such functions begin, for when there is no file.
const LIBRARY_FUNCTIONS: [&str; 9] = [
    "std::",
    "core::",
    "alloc::",
    "uvm::",
    "uvm_runtime::",
    "uvm_team::",
    "uvm_capi::",
    "__",
    "_IO_",
];
/// How the names of shared libraries begin that hold nothing else.
const LIBRARY_MODULES: [&str; 8] =
    ["libc.so", "libc-", "libm.so", "libstdc++", "libgcc", "libuvm", "ld-", "[vdso]"];
/// Parts of the paths of code that came ready built, so that `-g` is no advice.
const INSTALLED_MODULES: [&str; 6] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib-dynload/",
    "/bin/python",
    "/libpython",
    "/usr/lib",
];

/// The label of a place that the trace does not have.
pub(super) const UNKNOWN: &str = "(unknown)";

/// A place in [`Sources`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SourceId(pub(super) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Language {
    Rust,
    C,
    Python,
}

impl Language {
    fn of(file: &str) -> Option<Self> {
        match Path::new(file).extension()?.to_str()? {
            "rs" => Some(Self::Rust),
            "c" | "cc" | "cpp" | "cu" | "h" => Some(Self::C),
            "py" => Some(Self::Python),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Source {
    /// Unique.
    pub(super) label: String,
    pub(super) line: Option<(String, u32)>,
    pub(super) function: Option<String>,
    pub(super) language: Language,
}

/// The code at one address.
#[derive(Clone, Copy)]
struct Frame {
    source: SourceId,
    is_library: bool,
    /// How many bytes of the stack it uses, up to and with its return address.
    size: Option<u64>,
}

/// A file of code that is as it was when the trace was recorded.
struct Binary {
    debug: Loader,
    image: Image,
}

#[derive(Default)]
pub(super) struct Sources {
    sources: Vec<Source>,
    by_label: HashMap<String, SourceId>,
    /// By address.
    modules: BTreeMap<u64, Module>,
    /// By path.
    binaries: HashMap<String, Option<Binary>>,
    frames: HashMap<u64, Frame>,
    calls: HashMap<Caller, SourceId>,
    /// The modules in which a fault had no line.
    lineless: BTreeSet<String>,
}

impl Index<SourceId> for Sources {
    type Output = Source;

    fn index(&self, id: SourceId) -> &Source {
        &self.sources[id.0 as usize]
    }
}

impl Sources {
    pub(super) fn add_module(&mut self, module: Module) {
        if self.modules.get(&module.address) != Some(&module) {
            // It may take the place of one that was unloaded.
            let within = |address: u64| address.wrapping_sub(module.address) < module.bytes;
            self.frames.retain(|&address, _| !within(address));
            self.calls.retain(|call, _| !matches!(*call, Caller::Address(at) if within(at as u64)));
            self.modules.retain(|&address, _| !within(address));
            self.modules.insert(module.address, module);
        }
    }

    pub(super) fn unknown(&mut self) -> SourceId {
        self.intern(UNKNOWN.into(), None, None, Language::C)
    }

    pub(super) fn of_call(&mut self, call: Caller) -> SourceId {
        if let Some(&known) = self.calls.get(&call) {
            return known;
        }
        let source = match &call {
            // The address before the one that it returns to is still the call's.
            Caller::Address(address) => self.frame((*address as u64).saturating_sub(1)).source,
            Caller::Source { file, line } => {
                // A Python script can have any name, and what is typed in is called `<stdin>`.
                let language = Language::of(file).unwrap_or(Language::Python);
                match line {
                    // Code that works for others, such as the offloader, says for whom.
                    0 => self.intern(file.clone(), None, None, language),
                    _ => self.intern(
                        format!("{file}:{line}"),
                        Some((file.clone(), *line)),
                        None,
                        language,
                    ),
                }
            }
            _ => self.unknown(),
        };
        self.calls.insert(call, source);
        source
    }

    /// The innermost frame of the programmer's, or else the one that faulted.
    pub(super) fn of_fault(&mut self, fault: &Fault) -> SourceId {
        let Some(pc) = fault.pc else { return self.unknown() };
        let first = self.frame(pc);
        let (mut frame, mut address, mut depth) = (first, pc, 0u64);
        while frame.is_library {
            let slot = frame.size.and_then(|size| depth.checked_add(size.checked_sub(8)?));
            let Some(&(slot, back)) = fault.stack.iter().find(|word| Some(word.0) == slot) else {
                (frame, address) = (first, pc);
                break;
            };
            (address, depth) = (back.saturating_sub(1), slot.saturating_add(8));
            frame = self.frame(address);
        }
        if self[frame.source].line.is_none()
            && let Some(Module { path, .. }) = module_at(&self.modules, address)
            && !is_library_module(path)
            && !INSTALLED_MODULES.iter().any(|part| path.contains(part))
            && !self.lineless.contains(path)
        {
            self.lineless.insert(path.clone());
        }
        frame.source
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let changed = self.binaries.iter().filter(|(_, binary)| binary.is_none());
        let changed: BTreeSet<&String> = changed.map(|(path, _)| path).collect();
        let bare = self
            .lineless
            .iter()
            .filter(|path| self.binaries.get(*path).is_some_and(Option::is_some));
        let changed = changed.into_iter().filter(|path| !is_library_module(path)).map(|path| {
            format!(
                "{path} has changed or gone since it was traced, so its source lines are unknown"
            )
        });
        changed.chain(bare.map(|path| {
            format!(
                "{path} has no source lines for some faults: build it with -g, or for Rust with \
                 CARGO_PROFILE_RELEASE_DEBUG=line-tables-only"
            )
        }))
    }

    pub(super) fn into_labels(self) -> Vec<String> {
        self.sources.into_iter().map(|source| source.label).collect()
    }

    fn frame(&mut self, address: u64) -> Frame {
        let frame = self.frames.get(&address).copied().unwrap_or_else(|| self.look_up(address));
        self.frames.insert(address, frame);
        frame
    }

    fn look_up(&mut self, address: u64) -> Frame {
        let Some(module) = module_at(&self.modules, address).filter(|it| !it.path.is_empty())
        else {
            let source = self.intern(format!("{address:#x}"), None, None, Language::C);
            return Frame { source, is_library: false, size: None };
        };
        let offset = (address - module.address).wrapping_add(module.offset);
        let name = file_name(&module.path).to_owned();
        let mut is_library = is_library_module(&module.path);
        let binary =
            self.binaries.entry(module.path.clone()).or_insert_with(|| Binary::open(module));
        let found = binary.as_ref().and_then(|it| Some((it, it.image.address_of(offset)?)));
        let size = found.and_then(|(binary, address)| binary.image.frame_size(address));
        let (line, function) = found.map(|(binary, at)| binary.describe(at)).unwrap_or_default();

        let source = match (line, function) {
            (Some((file, line)), function) => {
                is_library |= is_library_file(&file);
                let label = format!("{}:{line}", shorten(&file, &module.path).display());
                let language = Language::of(&file).unwrap_or(Language::C);
                self.intern(label, Some((file, line)), function, language)
            }
            (None, Some(function)) => {
                is_library |= is_library_function(&function);
                self.intern(format!("{function} in {name}"), None, Some(function), Language::C)
            }
            (None, None) => self.intern(format!("{name}+{offset:#x}"), None, None, Language::C),
        };
        Frame { source, is_library, size }
    }

    fn intern(
        &mut self,
        label: String,
        line: Option<(String, u32)>,
        function: Option<String>,
        language: Language,
    ) -> SourceId {
        *self.by_label.entry(label).or_insert_with_key(|label| {
            self.sources.push(Source { label: label.clone(), line, function, language });
            SourceId(self.sources.len() as u32 - 1)
        })
    }
}

impl Binary {
    fn open(module: &Module) -> Option<Self> {
        let path = Path::new(&module.path);
        if !path.is_file() || internal::trace::stamp(path) != module.stamp {
            return None;
        }
        Some(Self { debug: Loader::new(path).ok()?, image: Image::new(File::open(path).ok()?)? })
    }

    /// The line and the function at `address`: the programmer's, if one was inlined into there.
    fn describe(&self, address: u64) -> (Option<(String, u32)>, Option<String>) {
        let mut inlined = Vec::new();
        let mut frames = self.debug.find_frames(address).ok();
        while let Some(frame) = frames.as_mut().and_then(|frames| frames.next().ok()?) {
            let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
            // Code that the compiler merged from several lines has none, and takes its caller's.
            let line = frame.location.and_then(|at| Some((at.file?.to_owned(), at.line?)));
            inlined.extend(line.map(|line| (line, function)));
        }
        let own = inlined.iter().position(|((file, _), _)| !is_library_file(file));
        let (line, function) = inlined.into_iter().nth(own.unwrap_or(0)).unzip();
        let symbol = || self.debug.find_symbol(address).map(readable);
        (line, function.flatten().or_else(symbol))
    }
}

/// The name of a function, without the types of its result and its parameters.
pub(super) fn readable(symbol: &str) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let is_rust = || addr2line::demangle(symbol, gimli::DW_LANG_Rust);
    let is_cpp = || Symbol::new(symbol).ok()?.demangle_with_options(&options).ok();
    // A name such as `f` is also the mangled form of a type.
    let is_mangled = symbol.starts_with(['_']);
    is_mangled.then(|| is_rust().or_else(is_cpp)).flatten().unwrap_or_else(|| symbol.into())
}

/// A kernel's name. The namespaces of C++ are left out, which can be most of a line.
pub(super) fn kernel_name(symbol: &str) -> String {
    let name = readable(symbol);
    if name == symbol {
        return name;
    }
    let name = name.replace("(anonymous namespace)::", "");
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (scopes, last) = name.rsplit_once("::").unwrap_or(("", &name));
    scopes.split("::").map(|part| part.trim_end_matches(is_word)).chain([last]).collect()
}

fn module_at(modules: &BTreeMap<u64, Module>, address: u64) -> Option<&Module> {
    let (_, module) = modules.range(..=address).next_back()?;
    (address - module.address < module.bytes).then_some(module)
}

/// `file` from the directory on that it shares with `binary`, which is usually the project's.
fn shorten<'a>(file: &'a str, binary: &str) -> &'a Path {
    let shared = Path::new(binary).ancestors().filter(|directory| directory.parent().is_some());
    let mut rests = shared.filter_map(|directory| Path::new(file).strip_prefix(directory).ok());
    rests.next().unwrap_or(file.as_ref())
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_library_file(path: &str) -> bool {
    LIBRARY_FILES.iter().any(|part| path.contains(part))
}

fn is_library_function(name: &str) -> bool {
    LIBRARY_FUNCTIONS.iter().any(|start| name.trim_start_matches(['<', '&']).starts_with(start))
}

fn is_library_module(path: &str) -> bool {
    LIBRARY_MODULES.iter().any(|start| file_name(path).starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_named_as_its_source_would_call_it() {
        let symbol =
            "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEEEEviT0_";
        assert_eq!(kernel_name(symbol), "vectorized_elementwise_kernel<4, FillFunctor<float> >");
        assert_eq!(kernel_name("_ZN12_GLOBAL__N_14stepEPfi"), "step");
        for name in ["f", "add", "solver::step", "_private"] {
            assert_eq!(kernel_name(name), name);
        }
    }
}
