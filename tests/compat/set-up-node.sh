#!/bin/sh
# Makes the current namespaces look like the node n1, with the files that are in NODE_DIRECTORY.
# usage, in new user, mount and network namespaces: set-up-node.sh NODE_DIRECTORY
set -eu
# The fixture's certificates were issued in 2150, and noded sets the clock to that date if it has the privilege.
if grep -q ' 4294967295$' /proc/self/uid_map; then
    echo "$0 must run in a user namespace" >&2
    exit 1
fi
cd "$1"

ip link set lo up
ip link add eth0 address 02:ab:cd:00:00:01 up type veth peer name peer0
ip link set peer0 up

# With these directories empty, noded finds no driver to load.
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/bus
mount -t tmpfs tmpfs /sys/devices/system/cpu

mkdir -p dev/shm
for device in null zero urandom; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
touch dev/ttyS0
mkfifo dev/kmsg
mount -t tmpfs tmpfs dev/shm

# Git stores no hard links. Each VM's base is one to its image.
for vm in var/lib/outboard/vms.1/vms/*; do
    ln var/lib/outboard/vms.1/images/counter.img "$vm/base"
done

# Each slot is a sparse file of 768 MiB whose last block is the label.
mount -t tmpfs tmpfs /run
mkdir -p /run/dbus /run/initd/slots boot/EFI/outboard
for slot in a b; do
    dd if=slots/$slot.label of=/run/initd/slots/$slot bs=4096 seek=196607 status=none
done
ln -s b /run/initd/slots/running
ln -s /run var/run

for directory in boot dev var; do
    mount --no-mtab --rbind $directory /$directory
done
