# The end-to-end tests against the previous release, and the check for new CUDA calls. See docs/development/testing.md.

.PHONY: test-remote-release

test-remote-release: dist fixtures $(PREVIOUS_RELEASE)/dist/bin/outboard
	$(CARGO_TEST) --test remote -- --ignored previous_release </dev/null

.PHONY: missing-calls

# Compares the headers of the version that the client implements with the newest on PyPI.
missing-calls: | $(VENV)/bin/pip
	version=$$(sed -nE 's/^const CUDA_VERSION: i32 = ([0-9]{2})0([0-9])0;/\1.\2/p' client/src/ffi/startup.rs); \
	    $(VENV)/bin/pip install -q --upgrade --target build/cuda-implemented "nvidia-cuda-runtime==$$version.*"
	$(VENV)/bin/pip install -q --upgrade --target build/cuda-newest nvidia-cuda-runtime
	scripts/list-missing-calls.py build/cuda-{implemented,newest}/nvidia/*/include
