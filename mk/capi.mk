# The C interface: `make install PREFIX=DIR`, `make header` and the C tests.

PREFIX ?= /usr/local
# The cargo profile that is installed: release or dev.
PROFILE ?= release
# Cargo features of the library and the command, such as mpi.
FEATURES ?=
export PREFIX DESTDIR FEATURES

.PHONY: install header test-c
TESTS += test-c

install:: libclang
	$(CARGO) build --locked --profile $(PROFILE) --features '$(FEATURES)' -p uvm-capi -p uvm-tools
	@runtime/capi/install '$(TARGET)/$(PROFILE:dev=debug)'

# `cargo test` fails while a committed header differs from what this writes.
header: libclang
	UVM_WRITE_HEADER=1 $(CARGO) test --locked -p uvm-capi -p uvm-shmem --test header

test-c: c-tools
	MAKE='$(MAKE)' runtime/capi/tests/run
