# The performance page's tables and plots, from the samples that tests/bench/bench.py saved.

.PHONY: performance-page

performance-page: build/plotting/matplotlib
	PYTHONPATH=build/plotting python3 tests/bench/publish.py tests/bench/results/samples.jsonl \
	    --page docs/development/benchmark-results.md --summary-page docs/performance.md

build/plotting/matplotlib: | build/venv/bin/pip
	build/venv/bin/pip install -q --upgrade --target $(@D) 'matplotlib>=3.7'
