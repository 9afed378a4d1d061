#!/bin/sh
# Prints the RDMA link's round trip and bandwidth next to perftest's, as medians of alternating runs.
#
# Usage: compare-perftest.sh BENCH-LINK SERVER [PERFTEST-OPTION...]
# The client's settings must name the gpu-serverd on SERVER. ON_SERVER runs a command there, and is `ssh SERVER` unless
# it is set. The exit status is 1 if a pinned copy reaches less than 90% of perftest's bandwidth.
set -eu

bench=$1 server=$2
shift 2
options=$*

# Runs both ends of a perftest program, and prints one column of its row of results.
# shellcheck disable=SC2086
run_perftest() {
    column=$1
    shift
    ${ON_SERVER-ssh $server} "$@" -F $options >/dev/null 2>&1 &
    sleep 2
    "$@" -F $options "$server" 2>/dev/null | awk -v column="$column" '$1 ~ /^[0-9]+$/ && NF > 4 { print $column }'
    wait
}

for _ in $(seq "${ROUNDS:-3}"); do
    OUTBOARD_LINK=rdma "$bench" | sed 's/^/outboard: /'
    # perftest reports half a round trip, and MiB/s. Its messages are the size of the link's largest chunk.
    echo "perftest: round trip, us: $(run_perftest 5 ib_write_lat -s 64 -n "${MESSAGES:-5000}" | awk '{ print 2 * $1 }')"
    for test in write:upload read:download; do
        mib=$(run_perftest 4 "ib_${test%:*}_bw" -s 2097152 -t 16 -n "${MESSAGES:-5000}")
        echo "perftest: pinned ${test#*:}, MB/s: $(echo "$mib" | awk '{ print $1 * 1.048576 }')"
    done
done | sort -t: -k2,2 -k1,1 -k3,3n | awk -F': ' '
    function get_median(tool, row) { return values[tool, row, int((count[tool, row] + 1) / 2)] }
    $3 + 0 > 0 { if (!seen[$2]++) rows[++total] = $2; values[$1, $2, ++count[$1, $2]] = $3 }
    END {
        printf "%-26s %10s %10s %7s\n", "", "outboard", "perftest", "ratio"
        for (i = 1; i <= total; i++) {
            outboard = get_median("outboard", rows[i]); perftest = get_median("perftest", rows[i])
            if (perftest) printf "%-26s %10.1f %10.1f %7.2f\n", rows[i], outboard, perftest, outboard / perftest
            else printf "%-26s %10.1f\n", rows[i], outboard
            if (rows[i] ~ /^pinned/ && perftest && outboard >= 0.9 * perftest) passed_count++
        }
        exit passed_count != 2
    }'
