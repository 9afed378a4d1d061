#!/bin/sh
# Builds the lab's substitute for a cloud image: Debian 13 with cloud-init, and with neither Outboard nor rdma-core. It
# is minimal because it boots inside an emulated machine, where every process and console line is slow.
# A variant has Debian's cloud kernel (cloud), NetworkManager (network-manager), or is Debian 12 (bookworm).
# usage: debian.sh OUTPUT.qcow2 BUSYBOX [VARIANT]
set -eu
output=$1
root=$output.root
raw=$output.raw
busybox=$2
rm -rf "$root" "$raw"

packages=linux-image-amd64
network_service=systemd-networkd
case ${3:-} in
cloud) packages=linux-image-cloud-amd64 ;;
network-manager) packages=$packages,network-manager network_service=NetworkManager ;;
bookworm) export SUITE=bookworm ;;
esac

# Debian 12's packages have these under /lib.
modules='*/lib/modules/*/kernel'
set --
for path in '/usr/share/doc/*' '/usr/share/man/*' '/usr/share/locale/*' '/usr/share/i18n/*' '/usr/lib/udev/hwdb.d/*' \
    '/usr/lib/*/gconv/*' "$modules/*"; do
    set -- "$@" "--dpkgopt=path-exclude=$path"
done
for path in crypto/crc32 drivers/acpi/button drivers/block/virtio_blk drivers/infiniband/core drivers/infiniband/sw/rxe \
    drivers/dca drivers/i2c/algos drivers/virtio drivers/input/evdev drivers/net/net_failover drivers/net/virtio drivers/net/ethernet/intel/igb fs/autofs fs/configfs fs/ext4 \
    fs/fat fs/jbd2 fs/mbcache fs/nls lib/ net/core/failover net/ipv4/udp_tunnel net/ipv6/ip6_udp_tunnel; do
    set -- "$@" "--dpkgopt=path-include=$modules/$path*"
done
# shellcheck disable=SC2016 # mmdebstrap expands "$1" in the hooks.
INITRD=No "$(dirname "$0")/../bootstrap.sh" "$root" --variant=essential "$@" \
    --include="$packages",systemd-sysv,udev,dbus,cloud-init,iproute2,grub-pc-bin,libstdc++6 \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools"' \
    --essential-hook='echo update_initramfs=no >"$1/etc/initramfs-tools/update-initramfs.conf"' \
    --dpkgopt=force-confold \
    --customize-hook="chroot \"\$1\" systemctl --quiet enable $network_service"
rm -f "$root"/boot/initrd.img-*
# cloud-init imports these at every boot if they exist, and needs neither.
(cd "$root/usr/lib/python3/dist-packages" && rm -r chardet jsonschema)
# No program in the guest reads these, and uploading them to an emulated host is slow.
(cd "$root" && rm -rf var/cache/debconf usr/lib/*/perl-base usr/share/grub usr/share/zoneinfo)

# An initrd that only mounts the root.
mkdir -p "$root/initrd/dev" "$root/initrd/root"
cp "$busybox" "$root/initrd/busybox"
for name in virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk crc32c_generic crc16 mbcache \
    jbd2 ext4; do
    # Each kernel has a different set of these built in, and Debian 12 does not compress its modules.
    file=$(find "$root/usr/lib/modules" -name "$name.ko*")
    [ -n "$file" ] || continue
    xz -dcf "$file" >"$root/initrd/$name"
    echo "/busybox insmod /$name"
done | { echo '#!/busybox sh' && cat; } >"$root/initrd/init"
cat >>"$root/initrd/init" <<'END'
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda1 /root
exec /busybox switch_root /root /sbin/init
END
chmod +x "$root/initrd/init"
chroot "$root" sh -c 'cd /initrd && find . | cpio --quiet -o -H newc >/boot/initrd && rm -r /initrd'

units=$root/usr/lib/systemd/system
for unit in "$units"/sys-*.mount "$units"/dev-*.mount "$units"/*.timer "$units"/*.automount modprobe@.service \
    getty.target grub-common.service kmod-static-nodes.service ldconfig.service systemd-binfmt.service \
    systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-journal-flush.service \
    systemd-modules-load.service systemd-network-generator.service systemd-random-seed.service systemd-remount-fs.service \
    systemd-sysusers.service systemd-tmpfiles-setup-dev.service systemd-tmpfiles-setup-dev-early.service \
    systemd-update-done.service; do
    ln -sf /dev/null "$root/etc/systemd/system/${unit##*/}"
done
rm "$root"/usr/lib/systemd/system-generators/systemd-*
find "$root/usr/lib/udev/rules.d" -type f ! -name '50-udev-default*' ! -name '60-persistent-storage.rules' \
    ! -name '60-input-id*' ! -name '70-power-switch*' ! -name '75-net-*' ! -name '80-drivers*' \
    ! -name '80-net-*' ! -name '99-*' -delete

# With any other data source, cloud-init could connect to the clouds' metadata addresses.
cat >"$root/etc/cloud/cloud.cfg.d/90_lab.cfg" <<'END'
datasource_list: [NoCloud]
ssh_genkeytypes: []
output: {all: ">> /var/log/cloud-init-output.log"}
cloud_init_modules: [bootcmd, write_files, set_hostname, users_groups, ssh]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts_vendor, scripts_per_boot, scripts_user]
END

mkdir -p "$root/boot/grub"
# Each exit from a nested guest takes about a millisecond under emulation. A periodic tick from the local APIC needs the
# fewest, and its host can lengthen the period. The HPET would keep waking QEMU, and the PCI scan would probe 256 buses.
fewer_exits='nohz=off highres=off lapic=notscdeadline hpet=disable pci=lastbus=0'
less_work='quiet systemd.show_status=no mitigations=off cryptomgr.notests init_on_alloc=0 audit=0'
# On a loaded machine any step can exceed a fixed timeout. The lab has its own, which follows the load.
no_timeouts='no_timer_check systemd.default_timeout_start_sec=infinity systemd.service_watchdogs=no udev.event_timeout=3600'
cat >"$root/boot/grub/grub.cfg" <<END
linux /vmlinuz rw console=ttyS0 $fewer_exits $less_work $no_timeouts
initrd /boot/initrd
boot
END
chroot "$root" grub-mkimage -O i386-pc -o /boot/core.img -p '(hd0,msdos1)/boot/grub' biosdisk part_msdos ext2 linux normal
truncate -s 512M "$raw"
echo 'start=2048, bootable' | sfdisk --quiet "$raw"
dd status=none conv=notrunc of="$raw" if="$root/usr/lib/grub/i386-pc/boot.img" bs=440 count=1
dd status=none conv=notrunc of="$raw" if="$root/boot/core.img" bs=512 seek=1
mke2fs -q -t ext4 -E offset=1048576,nodiscard -d "$root" "$raw" 511M
qemu-img convert -c -O qcow2 -o compression_type=zstd "$raw" "$output"
rm -r "$root" "$raw"
