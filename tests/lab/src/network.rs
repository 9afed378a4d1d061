//! The lab's network namespace, with its two bridges.

use nix::sched::{CloneFlags, unshare};
use outboard_test_support::run_shell;

use crate::config::HOST_ADDRESS;

/// Moves this thread, and the processes that it starts from now on, to a new network namespace that has only the
/// bridges `lab` and `fabric`.
pub fn enter_network_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("cannot create a network namespace; the lab needs root");
    // Without a MAC of its own, a bridge takes the lowest among its ports, which changes as machines start and stop.
    run_shell(&format!(
        "ip link set lo up
        ip link add lab address 02:ab:cd:00:00:fe type bridge
        ip address add {HOST_ADDRESS}/24 dev lab
        ip link set lab up
        ip link add fabric up type bridge mcast_snooping 0"
    ));
}

/// Adds a tap device for `machine_name` to `bridge`, and returns the device's name.
pub fn add_tap(bridge: &str, machine_name: &str) -> String {
    let tap = format!("{bridge}-{machine_name}");
    // The first command fails outside the lab's namespace, before anything is added to the real one.
    run_shell(&format!("ip link show lab; ip tuntap add {tap} mode tap; ip link set {tap} master {bridge} up"));
    tap
}
