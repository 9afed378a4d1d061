#!/bin/bash
# Runs a command as process 1 of new namespaces, in new child cgroups that are removed afterwards.
# usage: isolate.sh COMMAND…
set -euo pipefail

cgroups=()
# The namespace's processes may still be exiting.
remove_cgroups() {
    for cgroup in "${cgroups[@]}"; do
        for _ in {1..50}; do
            find "$cgroup" -depth -type d -delete 2>/dev/null && continue 2
            sleep 0.2
        done
        echo "cannot remove the cgroup $cgroup" >&2
    done
}
while IFS=: read -r _ controllers path; do
    if [ -z "$controllers" ]; then
        mount_point=$(findmnt -fno TARGET -t cgroup2) || continue
    else
        mount_point=$(findmnt -fno TARGET -t cgroup -O "$controllers") || continue
    fi
    cgroup=$mount_point${path%/}/outboard-kubernetes.$$
    mkdir "$cgroup"
    cgroups+=("$cgroup")
    trap remove_cgroups EXIT
    if [[ $controllers == *cpuset* ]]; then
        for name in cpus mems; do cat "$cgroup/../cpuset.$name" >"$cgroup/cpuset.$name"; done
    fi
done </proc/self/cgroup

(
    for cgroup in "${cgroups[@]}"; do echo $BASHPID >"$cgroup/cgroup.procs"; done
    exec unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child --mount-proc "$@"
)
