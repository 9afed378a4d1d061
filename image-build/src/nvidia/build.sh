# shellcheck shell=sh
# Runs in the build system that modules.rs sets up: NVIDIA's module source is in /mnt, and results go to /out.
cd /mnt || exit

# Linux 6.12's stable updates gave pci_resize_resource a fourth argument, the BARs to leave alone. For a driver that
# predates it, supply "none" from the kernel's header, so that NVIDIA's source stays as shipped.
if ! grep -rqi --include='*.c' exclude_bars .; then
    sed -i '/int exclude_bars);/a #define pci_resize_resource(dev, bar, size) pci_resize_resource(dev, bar, size, 0)' \
        "/lib/modules/$RELEASE/source/include/linux/pci.h"
fi

if ! make -j"$(nproc)" modules KERNEL_UNAME="$RELEASE" NV_KERNEL_MODULES="$MODULES" >/tmp/log 2>&1; then
    grep -E ' error: |^ERROR|\*\*\*' /tmp/log | head -n 12 >&2
    exit 1
fi

mkdir /out
for module in $MODULES; do
    cp "$module.ko" /out
    if "$STRIP_MODULES"; then
        strip --strip-debug "/out/$module.ko"
    fi
    modinfo --field depends "$module.ko" >>/out/depends
done
