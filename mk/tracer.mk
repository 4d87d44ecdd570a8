# The tracer's tests that need more than cargo gives them: a browser, and the C library.

CHROMIUM ?= chromium

.PHONY: test-tracer
TESTS += test-tracer

test-tracer: libclang
	@scripts/need Chromium 'command -v $(CHROMIUM)' chromium chromium chromium
	$(CARGO) build --locked
	CHROMIUM='$(CHROMIUM)' $(CARGO) test --locked --test trace -- --ignored --skip a_gpu
