//! Enrollment with a TPM, and netboot beside another DHCP server.

use std::{path::Path, process::Command};

use outboard_lab::{
    Boot, Daemon, Hardware, Lab, Machine,
    config::{NODE_ADDRESS, NODE_MAC, SHELL, SIMULATED_GPU, format_dhcp_cluster},
    netboot::{DHCP_OPTIONS, approve_node, start_server, wait_for_enrollment_code},
    try_run, wait_for,
};

/// Starts a software TPM in `state_directory`, and returns it with the QEMU arguments that attach it.
fn start_tpm(lab: &Lab, state_directory: &Path) -> (Daemon, String) {
    let socket = state_directory.join("tpm");
    let mut swtpm = Command::new("swtpm");
    swtpm.args([
        "socket",
        "--tpm2",
        "--tpmstate",
        "dir=.",
        "--ctrl",
        &format!("type=unixio,path={}", socket.display()),
    ]);
    let tpm = lab.spawn("swtpm", swtpm.current_dir(state_directory));
    wait_for("the TPM's socket", || socket.metadata().map_err(|error| error.to_string()));
    let device = "-tpmdev emulator,id=tpm,chardev=swtpm -device tpm-tis,tpmdev=tpm";
    (tpm, format!("-chardev socket,id=swtpm,path={} {device}", socket.display()))
}

#[test]
fn approval_is_bound_to_tpm() {
    let lab = Lab::new("uefi-pxe", &[&format_dhcp_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let mut server = start_server(&lab, DHCP_OPTIONS);
    let tpm_directory = tempfile::tempdir().unwrap();
    let (_tpm, qemu_args) = start_tpm(&lab, tpm_directory.path());
    let mut machine = Machine::start(&lab, "n1", Boot::UefiPxe, Hardware::with_args(&qemu_args));
    let code = wait_for_enrollment_code(&mut machine, &mut server);
    approve_node(&lab, &code);
    machine.wait_for_shell();

    // After a reboot the node has a new key, and needs no new approval.
    let hash_key = "sha256sum /run/outboard/keys/nodes/n1.pem";
    let first_key_hash = machine.run_shell(hash_key);
    lab.run_outboard("reboot n1");
    machine.wait_for_shell();
    lab.wait_until_healthy();
    assert_ne!(machine.run_shell(hash_key), first_key_hash);
    drop(machine);

    let mut clone = Machine::start(&lab, "clone", Boot::BiosIpxe, Hardware::default());
    let clone_code = wait_for_enrollment_code(&mut clone, &mut server);
    assert_ne!(clone_code, code);
    assert!(try_run(&mut lab.outboard_command("status")).is_err(), "a machine with the same MAC got a certificate");
    // A node repeats its request if the reply is slow, so there may be more enrollments than boots.
    let log = server.log.read_all();
    let count_enrollments = |code: &str| log.matches(&format!("enrolled with code {code}")).count();
    assert!(count_enrollments(&code) >= 2 && count_enrollments(&clone_code) == 0, "{log}");
}

#[test]
fn proxy_dhcp_boots_only_listed_machines() {
    let lab = Lab::new("bios-ipxe", &[&format_dhcp_cluster("both"), SIMULATED_GPU, SHELL]);
    let mut server = start_server(&lab, "");
    let _dhcp_server = start_site_dhcp_server(&lab);

    let unlisted_hardware = Hardware { mac: "02:ab:cd:00:00:99", ..Hardware::with_args("-machine graphics=off") };
    let mut unlisted = Machine::start(&lab, "unlisted", Boot::BiosIpxe, unlisted_hardware);
    let mut machine = Machine::start(&lab, "n1", Boot::BiosIpxe, Hardware::default());
    unlisted.console().expect_line("Nothing to boot");
    drop(unlisted);
    approve_node(&lab, &wait_for_enrollment_code(&mut machine, &mut server));
    machine.wait_for_shell();
    assert!(machine.run_shell("qemu-system-x86_64 --version").starts_with("QEMU emulator version"));
    machine.run_shell("/sbin/modprobe -a vfio_pci kvm_amd vhost_net && test -c /dev/kvm");
    assert_eq!(server.log.read_all().matches("is booting").count(), 1);
}

/// Starts a DHCP server with no boot options, as another host on the bridge.
fn start_site_dhcp_server(lab: &Lab) -> Daemon {
    let script = format!(
        "ip link add router type veth peer name uplink netns {} && nsenter --net=/proc/{0}/ns/net ip link set uplink master lab up \
         && ip address add 192.0.2.2/24 dev router && ip link set router up \
         && exec dnsmasq --no-daemon --conf-file=/dev/null --port=0 --leasefile-ro --no-ping \
         --dhcp-range=192.0.2.100,192.0.2.199 --dhcp-host={NODE_MAC},id:*,{NODE_ADDRESS}",
        nix::unistd::gettid()
    );
    let mut server = lab.spawn("router", Command::new("unshare").args(["--net", "sh", "-fc", &script]));
    server.log.expect_line("DHCP, IP range");
    server
}
