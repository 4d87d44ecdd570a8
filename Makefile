# `make demo` and `make test` need only Rust and a C compiler. They install the rest if it is missing.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
UVM := $(TARGET)/release/uvm

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build demo bench test test-rust test-release lint lint-rust libclang

# Each part adds its own targets to these.
TESTS := test-rust
LINTS := lint-rust
include $(sort $(wildcard mk/*.mk))

build: libclang
	$(CARGO) build --release --locked -p uvm-tools

# The first run is not shown, because memory that a machine has never touched is very slow.
demo: build
	@device=$$($(UVM) doctor --device cuda >/dev/null 2>&1 && echo cuda || echo threads); \
	$(UVM) demo --device $$device >/dev/null && $(UVM) demo --device $$device

bench: build
	$(UVM) bench

test: $(TESTS)

lint: $(LINTS)

test-rust: libclang
	$(CARGO) test --locked

# Not part of `make test`: it builds everything twice more.
test-release: libclang c-tools
	scripts/check-release
	MAKE='$(MAKE)' scripts/check-compatibility

lint-rust: libclang
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS=-Dwarnings $(CARGO) doc --locked --no-deps -p uvm -p uvm-team -p uvm-runtime

# The userfaultfd crate generates its bindings with it.
libclang:
	@scripts/need libclang \
	  '[ -n "$$LIBCLANG_PATH" ] || find /usr/lib* /usr/local/lib -maxdepth 3 \( -name "libclang.so*" -o -name "libclang-[0-9]*.so*" \) | grep -q .' \
	  libclang-dev clang-devel clang
