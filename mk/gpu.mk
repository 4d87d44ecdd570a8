# The tests that need a CUDA driver. `cargo test` reports them as ignored. `make test` runs them on
# the simulated driver, and again on a real GPU if there is one.

.PHONY: test-sim test-gpu test-gpu-if-present
TESTS += test-sim test-gpu-if-present

GPU_TESTS := --test bench --test conformance --test devices --test demo --test doctor \
  --test exec --test manual --test reliability --test teams
SIMULATED := CARGO='$(CARGO)' tests/sim-cuda/run

# The simulated driver cannot run what NVRTC compiles, so such tests have `nvrtc` in their names.
test-sim: libclang
	$(CARGO) test --locked $(GPU_TESTS) --test trace --no-run
	$(SIMULATED) $(CARGO) test --locked $(GPU_TESTS) -- --ignored --skip nvrtc
	$(SIMULATED) $(CARGO) test --locked --test trace -- --ignored a_gpu
	$(SIMULATED) $(TARGET)/debug/uvm stress --device cuda --seconds 5

# The tests that make the driver fail have `simulated` in their names.
test-gpu: libclang
	$(CARGO) test --locked $(GPU_TESTS) -- --ignored --skip simulated
	$(CARGO) test --locked --test trace -- --ignored a_gpu
	runtime/exec/tests/run $(TARGET)/debug/uvm

test-gpu-if-present:
	@if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) test-gpu; \
	else echo 'There is no NVIDIA GPU, so the tests ran only on the simulated driver.'; fi
