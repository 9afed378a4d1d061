//! How `initd` supervises services.

use outboard_lab::{Lab, Machine, wait_for};

fn signal_and_wait_for_restart(lab: &Lab, machine: &Machine, service: &str, signal: &str) {
    let old_pid = lab.get_service_pid(service).unwrap();
    machine.run_shell(&format!("kill -{signal} {old_pid}"));
    wait_for(&format!("{service} to restart"), || {
        lab.get_service_pid(service).and_then(|pid| if pid == old_pid { Err(pid.to_string()) } else { Ok(()) })
    });
}

/// A service runs in its own cgroup, and its descendants are killed when it exits.
pub fn check_service_cgroups(machine: &mut Machine) {
    assert_eq!(machine.run_shell("cat /proc/self/cgroup"), "0::/lab-shell");
    assert_eq!(machine.run_shell("awk '/SigBlk/ { print $2 }' /proc/$(pidof dbus-daemon)/status"), "0000000000000000");
    let orphan_pid = machine.run_shell("setsid sleep 100000 >/dev/null 2>&1 & echo $!");
    let connection = machine.send_shell_line("kill -KILL $$");
    machine.wait_for_shell();
    drop(connection);
    // Its /proc entry disappears only once it has been both killed and reaped.
    wait_for("the orphan to be reaped", || machine.try_run_shell(&format!("! cat /proc/{orphan_pid}/stat")));
}

pub fn check_restart_after_kill(lab: &Lab, machine: &Machine) {
    for service in ["gpu-serverd", "noded", "dbus"] {
        signal_and_wait_for_restart(lab, machine, service, "KILL");
        machine.wait_for_log(&format!("initd: {service} was killed by SIGKILL"));
        lab.wait_until_healthy();
    }
    lab.run_cuda_program();
}

pub fn check_restart_after_hang(lab: &Lab, machine: &Machine) {
    let gpu_server_pid = lab.get_service_pid("gpu-serverd");
    signal_and_wait_for_restart(lab, machine, "noded", "STOP");
    machine.wait_for_log("initd: noded exceeded its watchdog timeout");
    lab.wait_until_healthy();
    assert_eq!(lab.get_service_pid("gpu-serverd"), gpu_server_pid, "gpu-serverd was restarted with noded");
}
