# docs/development/benchmarks.md describes this target.

.PHONY: bench-discovery

bench-discovery: dist
	cargo test --release --locked --workspace --test noded -- --ignored --nocapture benchmark_hundred_nodes </dev/null
