#!/bin/sh
# Installs the guest kit from this script's directory, and sets up the guest's virtual function. Run it as root at every boot.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
kit=$(dirname "$0")
library_directory=/usr/local/lib/outboard
# shellcheck source=/dev/null
. "$kit/settings"

log() { echo "outboard: $*" >&2; }

# write_file MODE FILE: replaces FILE with standard input. The rename is atomic, because FILE may be in use.
write_file() {
    mkdir -p "${2%/*}"
    cat >"$2.new"
    chmod "$1" "$2.new"
    mv -f "$2.new" "$2"
}

# install_file MODE NAME FILE: copies the kit's file NAME to FILE, unless they are equal.
install_file() { cmp -s "$kit/$2" "$3" || write_file "$1" "$3" <"$kit/$2"; }

# Prints the unresolved dependencies of the given libraries, and fails if there are none.
list_missing_dependencies() { LD_LIBRARY_PATH=${1%/*} ldd "$@" 2>&1 | grep 'not found'; }

install_client() {
    for name in libcuda libnvidia-ml; do
        install_file 644 $name.so.1 $library_directory/$name.so.1
        ln -sf $name.so.1 $library_directory/$name.so
    done
    install_file 755 outboard /usr/local/bin/outboard
    # The guest as a whole is the tenant, so all its users may read this key.
    install_file 644 tenant.pem /etc/outboard/tenant.pem
    # First in the search order, ahead of any libcuda that NVIDIA's packages install.
    echo $library_directory | write_file 644 /etc/ld.so.conf.d/00-outboard.conf
    if list_missing_dependencies $library_directory/libcuda.so.1 >&2; then
        log "this guest's libraries are too old for the client; use a newer image, or build Outboard on an older system"
        failed=1
    fi
}

# The guest's own rdma-core takes precedence over the kit's.
install_verbs() {
    rm -rf $library_directory/rdma /etc/libibverbs.d/outboard.driver /etc/ld.so.conf.d/zz-outboard-rdma.conf
    set -- /etc/libibverbs.d/*.driver
    [ ! -e "$1" ] || return 0
    # A provider works only with the libibverbs that it was built with.
    guest_verbs=$(ls /usr/lib64/libibverbs.so.1 /usr/lib/*/libibverbs.so.1 2>/dev/null || true)
    if [ -z "$guest_verbs" ] && [ -e "$kit/libibverbs.so.1" ]; then
        mkdir -p $library_directory/rdma/providers
        cp "$kit/libibverbs.so.1" "$kit"/libnl-*.so.* $library_directory/rdma
        cp "$kit"/lib*-rdmav*.so $library_directory/rdma/providers
        if ! list_missing_dependencies $library_directory/rdma/libibverbs.so.1 $library_directory/rdma/providers/* >/dev/null; then
            for provider in "$library_directory"/rdma/providers/*; do
                echo "driver ${provider%-rdmav*}"
            done | write_file 644 /etc/libibverbs.d/outboard.driver
            echo $library_directory/rdma | write_file 644 /etc/ld.so.conf.d/zz-outboard-rdma.conf
            return 0
        fi
        rm -r $library_directory/rdma
    fi
    log "CUDA programs use TCP until this guest has rdma-core; install the package ibverbs-providers or libibverbs"
}

# The client tracks managed and mapped memory through userfaultfd. A rule of the same name in /etc takes precedence.
allow_userfaultfd() {
    rule=udev/rules.d/70-outboard-userfaultfd.rules
    [ ! -e /etc/$rule ] || return 0
    install_file 644 userfaultfd.rules /run/$rule
    # udev has already processed the device during this boot.
    [ ! -c /dev/userfaultfd ] || chmod 666 /dev/userfaultfd
}

# RDMA locks the memory that it sends from.
raise_memlock_limit() {
    printf '%s - memlock unlimited\n' '*' root | write_file 644 /etc/security/limits.d/90-outboard.conf
    limit=/etc/systemd/system.conf.d/90-outboard.conf
    [ -e $limit ] || reload=1
    printf '[Manager]\nDefaultLimitMEMLOCK=infinity\n' | write_file 644 $limit
}

umask 022
failed=
reload=
install_client
allow_userfaultfd
if [ -n "$FUNCTION" ]; then
    install_verbs
    raise_memlock_limit
fi
ldconfig
if [ -n "$SHARED_MEMORY" ]; then
    write_file 644 /run/systemd/system/outboard-ivshmem.service <"$kit/ivshmem.service"
    reload=1
fi
if [ -d /run/systemd/system ]; then
    [ -z "$reload" ] || systemctl daemon-reload
    # cloud-init runs this early in the boot, so a start that waited would wait for cloud-init itself.
    [ -z "$SHARED_MEMORY" ] || systemctl --no-block restart outboard-ivshmem.service
fi
# Without an interface on the fabric, each server's fabric address would cost every program a timeout.
client_file=client.toml
[ -z "$FUNCTION" ] || sh "$kit/set-up-vf.sh" || client_file=client-no-fabric.toml
install_file 644 $client_file /etc/outboard/client.toml
[ -z "$failed" ] && log "the guest kit is installed"
