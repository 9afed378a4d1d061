#!/bin/sh
# Loads the drivers of the guest's virtual function, and gives its interface the fabric address. Fails if it cannot.
# Each problem is logged, and saved for `outboard doctor`.
# usage: set-up-vf.sh [ROOT]
set -eu
root=${1:-}
problem_file=$root/run/outboard/kit-problems
# shellcheck source=/dev/null
. "$(dirname "$0")/settings"

log() { echo "outboard: $*" >&2; }

report_problem() {
    log "$*"
    echo "$*" >>"$problem_file"
}

# Prints how to get the modules that this distribution leaves out of its cloud images.
describe_remedy() {
    release=$(uname -r)
    # shellcheck source=/dev/null
    distributions=$(. "$root/etc/os-release" && echo "${ID-} ${ID_LIKE-}") || true
    case "$distributions $release" in
    *ubuntu*) echo "install the package linux-modules-extra-$release" ;;
    *debian*-cloud-*) echo "install the package linux-image-amd64 in place of linux-image-$release" ;;
    *debian*) echo "reinstall the package linux-image-$release" ;;
    *fedora* | *rhel*) echo "install the package kernel-modules-extra-$release" ;;
    *suse*) echo "install the package kernel-default" ;;
    *) echo "install the distribution's generic kernel" ;;
    esac
}

load_module() { modprobe -q "$1" || missing="$missing, the module $1"; }

load_drivers() {
    for device in "$root"/sys/bus/pci/devices/*; do
        read -r alias <"$device/modalias"
        # Class 02 is network controllers.
        case $alias in *bc02sc*) ;; *) continue ;; esac
        if [ ! -e "$device/driver" ] && ! modprobe -q "$alias"; then
            missing="$missing, a driver for the adapter ${device##*/}"
            lacks_interface_driver=1
        elif [ -e "$root/sys/bus/pci/drivers/mlx5_core/${device##*/}" ]; then
            load_module mlx5_ib
        elif [ -e "$root/sys/bus/pci/drivers/mlx4_core/${device##*/}" ]; then
            load_module mlx4_ib
        fi
    done
    for module in ib_uverbs $MODULES; do load_module "$module"; done
    [ -z "$missing" ] || report_problem "this kernel lacks ${missing#, }; $(describe_remedy), and reboot"
    case "$MODULES:$missing" in *ib_ipoib*:*_ib* | *:*ib_ipoib*) lacks_interface_driver=1 ;; esac
}

# NetworkManager would run DHCP on the interface, and remove the fabric address each time that fails.
exclude_from_network_manager() {
    config_file=$root/etc/NetworkManager/conf.d/90-outboard.conf
    [ -d "$root/etc/NetworkManager" ] || return 0
    mkdir -p "${config_file%/*}"
    printf '[keyfile]\nunmanaged-devices+=mac:%s\n' "$(cat "$root/sys/class/net/$link/address")" >"$config_file"
    # It usually starts later, and then reads the file.
    [ ! -d "$root/run/NetworkManager/devices" ] || nmcli general reload conf || true
}

# udev can rename the interface between any two of these steps, so the caller repeats them all until they succeed.
configure_interface() {
    # An IPoIB interface's address ends in its port's GUID.
    link=$(cd "$root/sys/class/net" && grep -l "$FUNCTION\$" -- */address | head -n 1) && link=${link%/*} && [ -n "$link" ] &&
        exclude_from_network_manager &&
        { [ -z "$MTU" ] || ip link set dev "$link" mtu "$MTU" || errors="cannot set the MTU of $link to $MTU"; } &&
        ip link set dev "$link" up &&
        echo 1 >"$root/proc/sys/net/ipv6/conf/$link/keep_addr_on_down" &&
        ip -6 address replace "$ADDRESS" dev "$link" nodad &&
        { [ -z "$SOFT_ROCE" ] || [ -e "$root/sys/class/infiniband/rxe0" ] || rdma link add rxe0 type rxe netdev "$link" ||
            [ -n "$missing" ] || errors="cannot start software RoCE on $link"; } &&
        [ -e "$root/sys/class/net/$link" ]
}

missing=
lacks_interface_driver=
mkdir -p "${problem_file%/*}"
rm -f "$problem_file"
load_drivers
# If a driver is missing, the interface is not going to appear.
[ -z "$lacks_interface_driver" ] && attempt_count=60 || attempt_count=2
until errors= && configure_interface 2>"$problem_file.attempt"; do
    attempt_count=$((attempt_count - 1))
    if [ $attempt_count = 0 ]; then
        [ -n "$missing" ] || report_problem "cannot configure an interface with the address $FUNCTION. $(cat "$problem_file.attempt")"
        log "this guest reaches its GPU servers at their ordinary addresses"
        exit 1
    fi
    sleep 0.5
done
[ -z "$errors" ] || report_problem "$errors: $(cat "$problem_file.attempt")"
log "$link is on the fabric as $ADDRESS"
