# Teams: installing uvm-shmem, its C tests, and the builds without IPC and with MPI.

.PHONY: test-shmem test-no-ipc test-mpi lint-mpi bench-teams c-tools openmpi
TESTS += test-shmem test-no-ipc test-mpi
LINTS += lint-mpi

# After the rule that installs libuvm, which has these routines in it.
install::
	@FEATURES='$(FEATURES)' runtime/shmem/install

test-shmem: c-tools
	MAKE='$(MAKE)' runtime/shmem/tests/run

test-no-ipc: libclang
	$(CARGO) test --locked -p uvm-tools --features no-ipc --test teams

test-mpi: libclang openmpi c-tools
	$(CARGO) test --locked -p uvm-tools --features mpi --test teams
	MAKE='$(MAKE)' runtime/shmem/tests/run mpi

lint-mpi: libclang openmpi
	$(CARGO) clippy --locked -p uvm-team -p uvm-runtime -p uvm-tools --features mpi --all-targets -- -D warnings

# Beside Open MPI, with one PE for each core.
bench-teams: openmpi c-tools
	MAKE='$(MAKE)' benches/teams

c-tools:
	@scripts/need 'pkg-config or a C++ compiler' 'command -v pkg-config && command -v $(CXX)' \
	  'pkg-config g++' 'pkgconf-pkg-config gcc-c++' 'pkgconf gcc'

openmpi:
	@scripts/need 'Open MPI' 'mpirun --version && mpicc -E -include mpi.h -x c /dev/null' \
	  'openmpi-bin libopenmpi-dev' '' openmpi
