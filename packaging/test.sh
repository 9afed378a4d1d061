#!/bin/bash
# Installs the packages in a clean Debian root, and runs a CUDA program there on the simulated GPU.
# usage, as root in new mount and PID namespaces: test.sh ARCHIVES OLDEST-GLIBC
set -euo pipefail
. packaging/root.sh
create_clean_root iproute2,systemd,man-db
mkdir "$root/opt/test"
cp -R "$1"/* build/sim build/programs/demo packaging/inside.sh "$root/opt/test"

newest=$(objdump -T build/portable/bin/* build/portable/lib/* | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)
[ "$(printf '%s\n' "$newest" "GLIBC_$2" | sort -V | tail -1)" = "GLIBC_$2" ] || { echo "needs $newest"; exit 1; }

env -i PATH=/usr/sbin:/usr/bin HOME=/root unshare --net chroot "$root" /opt/test/inside.sh
