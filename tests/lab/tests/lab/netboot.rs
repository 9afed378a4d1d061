//! A node that boots from the network and runs from RAM.

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{SHELL, SIMULATED_GPU, format_dhcp_cluster},
    netboot::{DHCP_OPTIONS, approve_node, start_server, wait_for_enrollment_code},
    try_run,
};

#[test]
fn netbooted_node_serves_after_approval() {
    let lab = Lab::new("netboot", &[&format_dhcp_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let mut server = start_server(&lab, DHCP_OPTIONS);
    let mut machine = Machine::start(&lab, "n1", Boot::UefiPxe, Hardware::default());
    let code = wait_for_enrollment_code(&mut machine, &mut server);
    assert!(try_run(&mut lab.outboard_command("status")).is_err(), "the node responded before it was approved");
    approve_node(&lab, &code);
    lab.run_cuda_program();
    assert_eq!(machine.run_shell("find /boot -type f"), "/boot/cluster.toml", "the server sent more than the config");
}
