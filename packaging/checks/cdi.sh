#!/bin/bash
# Podman runs the demo program through the CDI spec, in a root that contains only the program and its C libraries.
. packaging/checks/host.sh
start_server

for file in $(ldd demo /usr/lib/outboard/lib/libcuda.so.1 | grep -oP '\s\K/\S+(?= \()' | sort -u); do
    install -D "$file" "root$file"
done
cp demo root
outboard cdi >/dev/null

# crun supports one version of cgroups or the other, and some machines mount both.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
podman=(podman --root /run/check/podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --runtime crun
    run --rm --cgroups disabled --network host --ulimit host)
gpu=(--device outboard.org/gpu=all)
demo=(--rootfs /run/check/root /demo)

echo "A container has no GPU until it is given the device."
expect_failure "[dD]river" "${podman[@]}" "${demo[@]}"
expect_pass "${podman[@]}" "${gpu[@]}" "${demo[@]}"

echo "The device works for an ordinary user, over TCP, and where the image sets a library path of its own."
expect_pass "${podman[@]}" "${gpu[@]}" --user 1000 --env OUTBOARD_LINK=tcp --env LD_LIBRARY_PATH=/opt/lib "${demo[@]}"

echo "A container runs under the lease that it is given, and under no other."
expect_pass outboard run --gpus 1 --gpu-memory 4GiB -- "${podman[@]}" "${gpu[@]}" --env OUTBOARD_LEASE "${demo[@]}"
wait_until has_lease_holders
expect_failure "nobody holds no lease" "${podman[@]}" "${gpu[@]}" --env OUTBOARD_LEASE=nobody "${demo[@]}"
echo "All passed, with $(podman --version)."
