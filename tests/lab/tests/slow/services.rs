//! An operator's own service, and the network services that a node uses.

use std::{net::UdpSocket, process::Command, thread, time::UNIX_EPOCH};

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{HOST_ADDRESS, SHELL, SIMULATED_GPU, format_cluster},
    wait_for,
};
use outboard_test_support::run_expecting_success;

/// Seconds from the NTP epoch, 1900, to the Unix epoch.
const NTP_EPOCH_OFFSET: u64 = 2_208_988_800;

#[test]
fn packaged_service_gets_its_libraries() {
    let opensm = "[image]\npackages = [\"opensm\"]\n[[service]]\nname = \"sm\"\ncommand = [\"/usr/sbin/opensm\", \"--version\"]\n";
    let lab = Lab::new("opensm", &[&format_cluster("vm-host"), opensm]);
    lab.run_image_build("unpack --out root");
    let root = lab.directory.join("root/n1");
    assert!(!root.join("usr/bin/gpu-serverd").exists());
    let version = run_expecting_success(Command::new("chroot").arg(root).args(["/usr/sbin/opensm", "--version"]));
    assert!(version.contains("OpenSM"));
}

#[test]
fn ntp_and_syslog_work_over_bond() {
    let servers = format!("ntp = [\"{HOST_ADDRESS}\"]\nsyslog = \"{HOST_ADDRESS}:514\"");
    let bond = "[[node.link]]\nname = \"bond0\"\nbond = [\"lan\"]\naddresses";
    let config = format_cluster("gpu-server").replace("ntp = []", &servers).replace("addresses", bond);
    let lab = Lab::new("bond", &[&config, SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    lab.isolate_network();
    let [ntp_socket, syslog_socket] = [123, 514].map(|port| UdpSocket::bind((HOST_ADDRESS, port)).unwrap());
    let tomorrow = UNIX_EPOCH.elapsed().unwrap().as_secs() + 24 * 3600;
    thread::spawn(move || serve_time(&ntp_socket, tomorrow));

    // LACP needs a port that reports its speed.
    let hardware = Hardware::with_args("-global virtio-net-pci.speed=10000 -global virtio-net-pci.duplex=full");
    let mut machine = Machine::start(&lab, "n1", Boot::Disk(&disk), hardware);
    machine.wait_for_shell();
    wait_for("the node to set its clock", || {
        let time = lab.wait_for_status()["time"].as_u64().unwrap();
        if time.abs_diff(tomorrow) < 3600 { Ok(()) } else { Err(time.to_string()) }
    });
    assert_eq!(machine.run_shell("cat /sys/class/net/bond0/bonding/slaves"), "lan");
    lab.run_cuda_program();

    syslog_socket.set_nonblocking(true).unwrap();
    wait_for("a syslog message", || {
        machine.run_shell("echo 'lab: syslog test message' >/dev/kmsg");
        let mut packet = [0; 2048];
        while let Ok(length) = syslog_socket.recv(&mut packet) {
            if String::from_utf8_lossy(&packet[..length]).contains("syslog test message") {
                return Ok(());
            }
        }
        Err("no packet contained the test message".into())
    });
}

/// Runs an SNTP server (RFC 4330) that always reports `unix_time`.
fn serve_time(socket: &UdpSocket, unix_time: u64) {
    let timestamp = ((unix_time + NTP_EPOCH_OFFSET) << 32).to_be_bytes();
    let mut request = [0; 48];
    while let Ok((_, client)) = socket.recv_from(&mut request) {
        // Version 4, server mode, stratum 1.
        let header = [0x24, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, b'L', b'O', b'C', b'L'];
        socket.send_to(&[&header[..], &timestamp, &request[40..], &timestamp, &timestamp].concat(), client).unwrap();
    }
}
