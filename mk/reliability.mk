# The tests again with signals, the loom models, and two checks that need too much of the machine to be part of `make test`.

.PHONY: test-signals test-loom lint-loom test-old-kernel test-container busybox
TESTS += test-signals test-loom
LINTS += lint-loom

LOOM := --locked --manifest-path tests/loom/Cargo.toml --target-dir $(TARGET)/loom

test-signals: libclang
	UVM_FAULTS=signal $(CARGO) test --locked --test contracts --test core --test devices \
	  --test reliability --test stress
	UVM_FAULTS=signal $(SIMULATED) $(CARGO) test --locked --test devices --test exec \
	  --test reliability -- --ignored --skip nvrtc

test-loom: libclang
	$(CARGO) test --locked -p uvm --features loom --lib engine::models
	$(CARGO) run $(LOOM)

lint-loom: libclang
	$(CARGO) clippy --locked -p uvm --features loom --all-targets -- -D warnings
	$(CARGO) fmt --all --check --manifest-path tests/loom/Cargo.toml
	$(CARGO) clippy $(LOOM) --workspace -- -D warnings

test-old-kernel: libclang busybox
	@scripts/need QEMU 'command -v qemu-system-x86_64' qemu-system-x86 qemu-system-x86-core qemu-system-x86
	@scripts/need dpkg 'command -v dpkg-deb' dpkg dpkg dpkg
	CARGO=$(CARGO) scripts/old-kernel $(TARGET)/old-kernel $(KERNEL_DEB)

test-container: libclang busybox
	@scripts/need Podman 'command -v podman && command -v runc' 'podman runc uidmap' 'podman runc' 'podman runc'
	$(CARGO) build --locked -p uvm-tools
	scripts/container-check $(TARGET)/debug/uvm

busybox:
	@scripts/need BusyBox 'command -v busybox' busybox-static busybox busybox
