# Coverage-guided fuzzing with libFuzzer and AddressSanitizer. docs/development/testing.md describes it.

FUZZ_SECONDS ?= 600
FUZZ_TARGETS := $(basename $(notdir $(wildcard fuzz/src/bin/*.rs)))
FUZZ_BIN_DIR := build/fuzz/target/x86_64-unknown-linux-gnu/debug
FUZZ_FLAGS := -Zsanitizer=address -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    $(addprefix -Cllvm-args=-sanitizer-coverage-,inline-8bit-counters pc-table trace-compares)

# An explicit target keeps RUSTFLAGS away from build scripts. RUSTC_BOOTSTRAP lets a stable compiler take -Z.
fuzz_cargo = cd fuzz && RUSTC_BOOTSTRAP=1 RUSTFLAGS='$(FUZZ_FLAGS)' \
    cargo $(1) --target x86_64-unknown-linux-gnu --target-dir ../build/fuzz/target

.PHONY: fuzz fuzzers fuzz-format fuzz-lint

fuzz: fuzz-lint $(FUZZ_TARGETS:%=fuzz-%)

lint: fuzz-format

fuzz-format:
	rustfmt --edition 2024 --check fuzz/src/lib.rs fuzz/src/bin/*.rs

fuzz-lint: fuzzers
	$(call fuzz_cargo,clippy) -- -D warnings

# Uses the product's lock file, so that the fuzzed dependencies are the released ones.
fuzzers: packages
	cp Cargo.lock fuzz/Cargo.lock
	$(call fuzz_cargo,build)

# The dictionary has the names in the config schema and the protocol's source.
build/fuzz/dictionary: docs/reference/config.schema.json $(wildcard lib/protocol/src/*.rs lib/protocol/src/lease/*.rs)
	mkdir -p $(@D)
	{ grep -oP '^ +"\K[a-z_-]+(?=": \{|",?$$)' $<; grep -ohP 'rename = "\K\w+' $(filter %.rs,$^); \
	    grep -ohP '^    (pub )?\K\w+(?=: |[,(]| \{)' $(filter %.rs,$^) | \
	    sed -E 's/(.)([A-Z])/\1_\2/g; s/.*/\L&/'; } | sort -u | sed 's/.*/"&"/' >$@

fuzz-%: fuzzers build/fuzz/dictionary
	mkdir -p build/fuzz/$*
	time $(FUZZ_BIN_DIR)/$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 -max_len=9000 -use_value_profile=1 -dict=build/fuzz/dictionary \
	    -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=build/fuzz/$*- build/fuzz/$*
