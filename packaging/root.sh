# shellcheck shell=bash
# Sourced, as root in new mount and PID namespaces, by the tests that need a clean Debian 13.

# Creates a Debian root with the given packages in $root, and removes it when the script exits.
# usage: create_clean_root PACKAGE,…
create_clean_root() {
    root=$(mktemp -d)
    chmod 755 "$root"
    trap 'umount -Rq "$root" || true; rm -rf --one-file-system "$root"' EXIT
    mount -t proc proc /proc
    tests/lab/bootstrap.sh "$root" --variant=apt --include="$1"
    mount --bind "$root" "$root"
    mount -t proc proc "$root/proc"
    mount --rbind /dev "$root/dev"
}
