# shellcheck shell=bash
# Sourced by each check, which runs as root in private namespaces; see packaging.mk. It simulates a machine with
# Outboard's two packages and the Debian packages that the arguments name. Every file and process that a check creates
# disappears with the namespaces.
set -Eeuo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"' ERR
trap '[ $? = 0 ] || tail -n 30 /run/check/*.log' EXIT
[ $$ = 1 ] || { echo "run this script through make"; exit 1; }
[ -L /lib ] || { echo "packages would be installed outside the overlays, since /usr is not merged"; exit 1; }
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
unset "${!OUTBOARD_@}" LD_LIBRARY_PATH XDG_CONFIG_HOME XDG_RUNTIME_DIR

mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
for directory in etc usr var; do
    mkdir -p /run/layers/$directory/{upper,work}
    mount -t overlay -o lowerdir=/$directory,upperdir=/run/layers/$directory/upper,workdir=/run/layers/$directory/work overlay /$directory
done
source=$PWD
mkdir -m1777 /run/check
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-download --no-install-recommends \
    -o Dir::Cache::archives="$source/build/debs" "$@" &>/run/apt.log || { cat /run/apt.log; exit 1; }
ip link set lo up
hostname localhost
rm -rf /etc/outboard /etc/cdi /etc/libvirt/qemu /var/lib/outboard

packaging/stage.sh outboard dist /
packaging/stage.sh outboard-client dist /
ldconfig
cp -R build/sim build/programs/{demo,hold} /run/check
cd /run/check

outboard init /etc/outboard >/dev/null
install -m644 /etc/outboard/keys/tenant.pem /etc/outboard/tenant.pem
printf 'version = 1\nservers = ["127.0.0.1:7470"]\nidentity = "tenant.pem"\n' >/etc/outboard/client.toml

# usage: wait_until COMMAND…
wait_until() {
    local deadline=$((SECONDS + 180))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "timed out waiting for: $*"; return 1; }
        sleep 0.2
    done
}
is_listening() { [ -n "$(ss -Hltn sport = ":$1")" ]; }
expect_pass() { timeout 120 "$@" | tail -1 | grep -x PASS >/dev/null; }
# usage: expect_failure PATTERN COMMAND…
expect_failure() {
    if timeout 120 "${@:2}" >output 2>&1; then return 1; fi
    grep -q "$1" output || { cat output; return 1; }
}
# Prints the holder of each lease, sorted, on one line.
list_lease_holders() { outboard gpu leases --json | jq -r '[.. | .holder? // empty] | sort | join(" ")'; }
has_lease_holders() { local found && found=$(list_lease_holders) && [ "$found" = "$*" ]; }

start_server() {
    OUTBOARD_SIM_MACHINE=check OUTBOARD_SIM_GPUS=2 LD_LIBRARY_PATH=/run/check/sim \
        gpu-serverd --config /etc/outboard/cluster.toml 2>>gpu-serverd.log &
    wait_until is_listening 7470
}
