# shellcheck shell=bash
# Writes ./driver.run, a mock of NVIDIA's installer that contains Debian's copy of the driver in the installer's layout.
set -euo pipefail

mmdebstrap --quiet --variant=extract --aptopt='Acquire::Check-Valid-Until "false"' \
    --include=nvidia-open-kernel-dkms,libcuda1,libnvidia-ml1,libnvidia-nvvm4,firmware-nvidia-gsp trixie packages \
    'deb http://deb.debian.org/debian trixie main contrib non-free non-free-firmware' \
    'deb http://deb.debian.org/debian-security trixie-security main contrib non-free non-free-firmware'
mkdir driver
mv packages/usr/src/nvidia-* driver/kernel-open
mv packages/usr/lib/firmware/nvidia/* driver/firmware
mv packages/usr/share/doc/libcuda1/copyright driver/LICENSE
find packages/usr/lib -type f \( -name 'libcuda.so*' -o -name 'libnvidia-*' \) -exec mv -t driver {} +
touch driver/nvidia-installer
rm -r packages

{
    # shellcheck disable=SC2016 # The installer expands these.
    echo '[ "$1 $2" = "--extract-only --target" ] && mkdir "$3" && tail -n +2 "$0" | tar -xC "$3"; exit'
    tar --sort=name --mtime=@0 -cC driver .
} >driver.run
