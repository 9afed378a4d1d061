#!/bin/bash
# Packs what tests/gpu/in_guest.py needs and a GPU machine lacks: QEMU, and a guest's kernel, shell and C library.
# usage: pack.sh QEMU-ROOT BUSYBOX OUTPUT.tar.xz
set -euo pipefail
qemu_root=$1 busybox=$2 output=$3
libraries=usr/lib/x86_64-linux-gnu
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
debian=$work/debian bundle=$work/bundle
mkdir -p "$debian" "$bundle"/qemu/{$libraries,usr/bin,usr/lib64,usr/share/qemu,usr/share/seabios} "$bundle"/root/{$libraries,usr/lib64,usr/sbin,modules}

loader=usr/lib64/ld-linux-x86-64.so.2
"$qemu_root/$loader" --library-path "$qemu_root/$libraries" --list "$qemu_root/usr/bin/qemu-system-x86_64" |
    awk '$1 ~ /^lib/ { print $3 }' | xargs cp -L -t "$bundle/qemu/$libraries"
for file in run $loader usr/bin/qemu-system-x86_64 usr/share/seabios/bios-256k.bin usr/share/qemu/{kvmvapic,linuxboot_dma}.bin; do
    cp -L "$qemu_root/$file" "$bundle/qemu/$file"
done

"$(dirname "$0")/../../lab/bootstrap.sh" "$debian" --variant=extract --mode=chrootless --skip=check/chrootless \
    --include=linux-image-cloud-amd64,libc-bin,libstdc++6
cp "$debian"/boot/vmlinuz-* "$bundle/vmlinuz"
cp -L "$debian/$libraries"/{libc.so.6,libm.so.6,libdl.so.2,libpthread.so.0,librt.so.1,libgcc_s.so.1,libstdc++.so.6} "$bundle/root/$libraries"
cp -L "$debian/$loader" "$bundle/root/$loader"
cp "$debian/usr/sbin/ldconfig" "$bundle/root/usr/sbin"
cp "$busybox" "$bundle/root/busybox"
# Numbered in the order of their dependencies. A module that has no file is built in.
index=10
for name in virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk failover net_failover virtio_net \
    fat vfat nls_cp437 nls_ascii; do
    find "$debian/usr/lib/modules" -name "$name.ko.xz" -exec xz -dc {} + >"$work/module"
    [ ! -s "$work/module" ] || cp "$work/module" "$bundle/root/modules/$((index++))-$name.ko"
done

mkdir -p "$(dirname "$output")"
tar -C "$bundle" -c . | xz -3 >"$output"
