#!/bin/bash
# RUSTC_WRAPPER for the test targets. It turns optimization off for test executables, since that takes most of their
# compile time. The libraries that they link, and the programs that they run, stay as `make dist` builds them.
if [[ " $* " == *" --test "* ]]; then
    exec "$@" -C opt-level=0 -C debug-assertions=off -C codegen-units=16
fi
exec "$@"
