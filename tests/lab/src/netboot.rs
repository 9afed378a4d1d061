//! The netboot server, and the enrollment of `n1`.

use crate::{clock::get_clock_kernel_args, lab::Lab, machine::Machine, process::Daemon};

/// Options of `image-build serve` for a network with no other DHCP server.
pub const DHCP_OPTIONS: &str = "--files files --dhcp 192.0.2.100-192.0.2.199";
/// Five groups of four hexadecimal digits, joined by dashes.
const CODE_LENGTH: usize = 24;

/// Builds the netboot files, isolates the network, and starts `image-build serve {options}`. It appends an `[image]`
/// table to the cluster file.
pub fn start_server(lab: &Lab, options: &str) -> Daemon {
    lab.write_config(&format!("{}\n[image]\nkernel_args = {:?}\n", lab.read_config(), get_clock_kernel_args()));
    lab.run_image_build("netboot --out files");
    lab.isolate_network();
    let mut server = lab.spawn("serve", &mut lab.image_build_command(&format!("serve --interface lab {options}")));
    server.log.expect_line("TFTP root is");
    server
}

/// Waits until the machine's console shows an enrollment code, and returns it.
#[track_caller]
pub fn read_enrollment_code(machine: &mut Machine) -> String {
    machine.console().expect_line("ment code:")[..CODE_LENGTH].to_owned()
}

/// Waits until the machine's console and the server show the same enrollment code, and returns it.
#[track_caller]
pub fn wait_for_enrollment_code(machine: &mut Machine, server: &mut Daemon) -> String {
    let code = read_enrollment_code(machine);
    server.log.expect_line(&format!("image-build approve n1 {code}"));
    code
}

/// Approves `code`, and waits until the node is healthy.
#[track_caller]
pub fn approve_node(lab: &Lab, code: &str) {
    lab.run_image_build(&format!("approve n1 {code}"));
    lab.wait_until_healthy();
}
