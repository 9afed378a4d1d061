#!/usr/bin/env bash
# On a machine with a real GPU and nvcc, as root: shows that a built root has all that NVIDIA's libraries need.
# gpu-serverd runs in a chroot of it, with this machine's driver libraries, and serves a program that has only PTX.
#     tests/lab/chroot-gpu.sh [ARCHIVE]        The archive comes from `make carry-root`.
# Set DRIVER_LIBRARIES if the driver is neither in /usr/local/nvidia/lib64 nor known to ldconfig.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The mounts below are in a private mount namespace, so they disappear however the script exits.
if [ "${1-}" != --inside ]; then
    work=$(mktemp -d)
    trap 'rm -rf --one-file-system "$work"' EXIT
    unshare --mount "$BASH" tests/lab/chroot-gpu.sh --inside "$work" "${1:-build/carry/root.tar.gz}"
    exit
fi
work=$2
root=$work/root
libraries=$root/usr/lib/x86_64-linux-gnu

mkdir "$root"
tar -xzf "$3" -C "$root"
nvcc -std=c++17 -gencode arch=compute_75,code=compute_75 -Itests/programs tests/programs/{demo,kernels}.cu -o "$work/demo"

driver=${DRIVER_LIBRARIES:-/usr/local/nvidia/lib64}
[ -e "$driver/libcuda.so.1" ] || driver=$(dirname "$(ldconfig -p | awk '/libcuda.so.1 .*x86-64/ && !seen++ { print $NF }')")
while read -r prefix; do
    for file in "$driver/$prefix"*; do
        # Links are followed, since they may lead to other directories.
        [ ! -e "$file" ] || cp -L "$file" "$libraries"
    done
done <image-build/src/nvidia/libraries.txt
echo "Driver libraries from $driver:" "$(cd "$libraries" && echo libcuda* libnvidia*)"

dist/bin/outboard init "$root/run/outboard" >/dev/null
for dir in dev proc sys; do
    mount --rbind "/$dir" "$root/$dir"
done

# Runs the program against a new server, so that no worker has a compiler loaded already.
run_demo() {
    env -u LD_LIBRARY_PATH chroot "$root" /usr/bin/gpu-serverd --config /run/outboard/cluster.toml >"$work/log" 2>&1 &
    local server=$! status=0
    for _ in $(seq 300); do
        ! grep -q 'serving .* MiB' "$work/log" || break
        sleep 0.2
    done
    timeout 120 dist/bin/outboard run --config "$root/run/outboard/cluster.toml" --link tcp -- "$work/demo" || status=$?
    kill $server
    wait $server || true
    cat "$work/log"
    return $status
}

run_demo
echo "The chroot served a program compiled from PTX. Without the driver's compilers, it must not:"
rm -f "$libraries"/libnvidia-{ptxjitcompiler,nvvm,gpucomp}*
if run_demo; then
    echo "FAILED: the program ran without a compiler, so it does not test PTX compilation" >&2
    exit 1
fi
echo "2 passed, 0 failed"
