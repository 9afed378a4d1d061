#!/bin/bash
# Clones the last commit into a clean Debian root, and runs make there as the README says.
# usage, as root in new mount and PID namespaces: clone.sh RUST-SYSROOT CARGO-HOME GOAL…
set -euo pipefail
. packaging/root.sh
create_clean_root ca-certificates,git,make
mkdir -p "$root"/{opt/rust,root/.cargo,srv}
mount --bind -o ro "$1" "$root/opt/rust"
git -c safe.directory='*' clone -q --bare --no-local . "$root/srv/outboard.git"

# The root reaches the package registries as this machine does.
bundle=/etc/ssl/certs/ca-certificates.crt
for file in /etc/hosts /etc/resolv.conf /etc/pip.conf $bundle; do
    [ ! -e "$file" ] || cp --remove-destination -L "$file" "$root$file"
done
[ ! -e "$2/config.toml" ] || cp "$2/config.toml" "$root/root/.cargo"
mapfile -t proxies < <(env | grep -iE '^(https?|no)_proxy=')

# shellcheck disable=SC2016 # The inner shell expands "$@".
env -i "${proxies[@]}" PIP_CERT=$bundle PATH=/opt/rust/bin:/usr/sbin:/usr/bin HOME=/root chroot "$root" bash -ec '
    git clone -q file:///srv/outboard.git /root/outboard
    make -C /root/outboard "$@"' make "${@:3}"
echo "All passed."
