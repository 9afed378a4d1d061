#!/bin/bash
# Runs a slow command with its output in a log file, and prints the log's last line periodically as progress.
# usage: run-with-log.sh DESCRIPTION LOG_FILE COMMAND...
set -euo pipefail
description=$1 log_file=$2
shift 2
PROGRESS_INTERVAL_SECONDS=30

# Runs until its standard input is closed.
report_progress() {
    local status
    while true; do
        status=0
        read -rt $PROGRESS_INTERVAL_SECONDS || status=$?
        ((status > 128)) || return 0
        printf '  [%3d s] %.100s\n' $SECONDS "$(tail -n 1 "$log_file" | sed 's/^ *//')"
    done
}

mkdir -p "$(dirname "$log_file")"
echo "$description (log: $log_file)"
exec {progress}> >(report_progress)
if ! "$@" &>"$log_file" {progress}>&-; then
    tail -n 15 "$log_file" | sed 's/^/  | /' >&2
    echo "FAILED: $description. The full log is $PWD/$log_file" >&2
    exit 1
fi
