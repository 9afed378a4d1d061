//! Blank machines become a cluster, and one of them is wiped and comes back from a generic image.

use std::fs::{self, File};

use outboard_appliance::block;
use outboard_lab::{
    Boot, Disk, Lab, Machine,
    config::{HOST_ADDRESS, SIMULATED_GPU, format_counter_vm},
    netboot::{DHCP_OPTIONS, read_enrollment_code, start_server},
};
use outboard_test_support::run_expecting_failure;

use crate::nodes::{CLUSTER_TABLE, format_node, get_hardware, wait_for_all_nodes};

const ROLES: [&str; 3] = ["vm-host", "gpu-server", "gpu-server"];

fn create_blank_disk(lab: &Lab, number: usize) -> Disk {
    let path = lab.directory.join(format!("n{number}.img"));
    File::create(&path).unwrap().set_len(3 << 30).unwrap();
    Disk { path, sector_size: 512 }
}

fn approve_machine(lab: &Lab, number: usize, machine: &mut Machine) {
    lab.run_image_build(&format!("approve n{number} {}", read_enrollment_code(machine)));
}

#[test]
fn blank_machines_become_a_cluster() {
    let nodes = [1, 2, 3].map(|number| format_node(number, ROLES[number - 1], "install_disk = '/dev/vda'\n"));
    let vm = format_counter_vm("a", "gpus = [{ memory = '1GiB' }]");
    let lab = Lab::new("installation", &[CLUSTER_TABLE, &nodes.concat(), &vm, SIMULATED_GPU]);
    let disks = [1, 2, 3].map(|number| create_blank_disk(&lab, number));
    lab.run_image_build(&format!("disk --generic {HOST_ADDRESS} --node n3 --out generic"));
    let server = start_server(&lab, DHCP_OPTIONS);

    let mut machines = [1, 2, 3].map(|number| {
        let disk = &disks[number - 1];
        let boot = if number == 2 { Boot::PxeThenDisk(disk) } else { Boot::DiskThenPxe(disk) };
        Machine::start(&lab, &format!("n{number}"), boot, get_hardware(number))
    });
    (1..).zip(&mut machines).for_each(|(number, machine)| approve_machine(&lab, number, machine));
    for machine in &mut machines {
        machine.console().expect_line("installing on /dev/vda");
        machine.console().expect_line("reboot: Restarting system");
    }
    wait_for_all_nodes(&lab);
    assert_eq!(lab.retry_outboard("upgrade --list --json").matches("\"running\": true").count(), 3);
    println!("three nodes run from their disks");
    lab.wait_for_output("logs n1 --source initd", "state partition size");
    lab.push_image("counter.img");
    lab.wait_for_console_suffix("a", "boots 1, clean shutdowns 0");
    lab.retry_outboard("run -- ../../programs/demo");
    let records = lab.run_outboard("key list");
    assert!((1..=3).all(|number| records.contains(&format!("n{number} (node)"))), "{records}");

    run_expecting_failure(&mut lab.outboard_command("node wipe n1 --yes"), "has the disks of a");
    let [_host, _gpu_server, mut spare] = machines;
    lab.retry_outboard("node wipe n3 --power-off --yes");
    spare.wait_for_exit();
    assert!(block::read_ends(&File::open(&disks[2].path).unwrap()).unwrap().iter().all(|&byte| byte == 0));
    println!("n3 is wiped");

    fs::rename(lab.directory.join("generic/gpu-server.img"), &disks[2].path).unwrap();
    let mut spare = Machine::start(&lab, "generic", Boot::Disk(&disks[2]), get_hardware(3));
    approve_machine(&lab, 3, &mut spare);
    wait_for_all_nodes(&lab);
    drop(server);
    spare.simulate_power_failure();
    let _spare = Machine::start(&lab, "enrolled", Boot::Disk(&disks[2]), get_hardware(3));
    wait_for_all_nodes(&lab);
}
