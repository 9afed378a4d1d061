#!/bin/bash
# Boots Debian 13's kernel in QEMU, with soft RoCE and ivshmem devices, and runs test suites from `init` there.
#
# Usage, as root and from the repository's root: boot.sh LINK-TEST-PROGRAM SUITE...
set -euo pipefail

# A private network and /run, so that the guest and its server do not affect the machine.
[ -n "${IS_ISOLATED-}" ] || IS_ISOLATED=1 exec unshare --mount --net "$0" "$@"
ip link set lo up
mount -t tmpfs tmpfs /run

unit_tests=$1 debian=$PWD/build/links/debian busybox=$PWD/build/lab/busybox guest_directory=/run/guest/opt/outboard
shift
mkdir -p $guest_directory /run/outboard/ivshmem/guest
cp -a dist/* build/sim build/programs/{cases,hold} target/release/bench-link tests/fabric/compare-perftest.sh $guest_directory
cp "$unit_tests" $guest_directory/link-tests
cp "$busybox" tests/fabric/guest/init /run/guest
dist/bin/outboard init $guest_directory/cluster >/dev/null
(
    cd "$debian"
    find . -path ./boot -prune -o -path ./usr/share -prune -o -path './usr/lib/modules/*.ko*' \
        ! -regex '.*/\(infiniband/\(core\|sw\)/.*\|.*udp_tunnel.*\|crc32.*\|.*virtio.*\|.*failover.*\)' -o -print |
        "$busybox" cpio -o -H newc
    cd /run/guest
    find . | "$busybox" cpio -o -H newc
) 2>/dev/null >/run/initrd

slices=()
for n in {0..7}; do
    slices+=(-object "memory-backend-file,id=s$n,mem-path=/run/outboard/ivshmem/guest/$n,size=16M,share=on")
    slices+=(-device "ivshmem-plain,memdev=s$n,addr=10.$n,multifunction=on")
done
LD_LIBRARY_PATH=$guest_directory/sim $guest_directory/bin/gpu-serverd --config $guest_directory/cluster/cluster.toml 2>"$debian/../host-server.log" &
trap 'kill $!' EXIT

timeout 1500 build/lab/qemu/run -M q35 -accel tcg -cpu max -m 3072 -nodefaults -display none -serial stdio \
    -no-reboot -nic user,model=virtio-net-pci "${slices[@]}" -kernel "$debian"/boot/vmlinuz-* -initrd /run/initrd \
    -append "console=ttyS0 quiet panic=-1 ${CASES:+CASES=$CASES} -- $*" </dev/null | tee /run/console
grep -q '^Everything passed' /run/console
