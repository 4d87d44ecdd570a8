# The Rust examples check their own results.

.PHONY: test-examples
TESTS += test-examples

test-examples: libclang
	set -e; for name in batched_prefetch force_host termination eviction_policy; do \
	  $(CARGO) run --locked --quiet --example $$name; \
	done
