#!/bin/sh
# Runs a VM host's bus, noded and vm-agent. The host has no /dev/kvm, so no VM gets further than its disk.
# usage, in new user, mount, network and UTS namespaces: start-host.sh HOST_DIRECTORY NAME PROGRAM_DIRECTORY BUS_CONFIG
set -eu
cd "$1"

# With these directories empty, noded finds no driver to load.
mount -t tmpfs tmpfs /sys/bus
mount -t tmpfs tmpfs /sys/devices/system/cpu

mkdir -p dev var/lib/outboard run/dbus
for device in null urandom; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
ln -s /run var/run
touch dev/ttyS0
mkfifo dev/kmsg
# noded would see end-of-file on the FIFO if it had no writer.
exec 3<>dev/kmsg
for directory in boot dev var run; do
    mount --no-mtab --rbind $directory /$directory
done

dbus-daemon --config-file "$4" --fork
"$3/noded" &
until [ -e /run/outboard/cluster.toml ]; do sleep 0.2; done
exec "$3/vm-agent" --config /run/outboard/cluster.toml --node "$2"
