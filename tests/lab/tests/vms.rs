//! The life cycle of VMs on their hosts, and the guest kit. These tests need many boots, some of them nested.

use std::{fs, net::TcpStream, process::Command};

use outboard_lab::{
    Boot, GUEST_DONE, Hardware, Lab, Machine, check_guest_output,
    config::{
        HOST_ADDRESS, NODE_ADDRESS, SHELL, SIMULATED_GPU, SSH_KEY, format_cluster, format_counter_vm, format_debian_vm,
        format_dhcp_cluster,
    },
    create_qemu_command,
    netboot::{DHCP_OPTIONS, start_server, wait_for_enrollment_code},
    wait_for,
};
use outboard_test_support::{get_artifact_path, run_expecting_failure, run_expecting_success};

const DATA_DISK_ARGS: &str =
    "-m 2048 -drive if=none,id=data,format=raw,file=data.img -device virtio-blk-pci,drive=data,serial=DATA-1";

fn add_data_disk_key(config: &str, serial: &str) -> String {
    config.replacen("role = ", &format!("data_disk = '{serial}'\nrole = "), 1)
}

fn create_blank_data_disk(lab: &Lab) {
    fs::File::create(lab.directory.join("data.img")).unwrap().set_len(2 << 30).unwrap();
}

/// Returns the `[[revoked]]` tables that `config apply` appends when it removes a VM.
fn get_revocations(lab: &Lab) -> String {
    let config = lab.read_config();
    config.find("[[revoked]]").map_or_else(String::new, |index| config[index..].to_owned())
}

fn get_qemu_pid(host: &Machine, vm: &str) -> String {
    host.run_shell(&format!("cat /sys/fs/cgroup/vm.guests/{vm}/cgroup.procs"))
}

/// Sends `text` to the console of `vm`, followed by Ctrl-], which detaches.
fn send_console_input(lab: &Lab, vm: &str, text: &str) {
    let path = lab.directory.join("console-input.txt");
    fs::write(&path, format!("{text}\x1d")).unwrap();
    let mut command = lab.outboard_command(&format!("vm console {vm}"));
    assert!(command.stdin(fs::File::open(path).unwrap()).output().unwrap().status.success());
}

/// Checks what the VMs `a` and `b` were given.
fn check_vm_resources(lab: &Lab, host: &Machine) {
    run_expecting_failure(&mut lab.outboard_command("vm stop a --identity keys/reader.pem"), "may not call Stop");
    run_expecting_failure(
        &mut lab.outboard_command("vm console a --identity keys/reader.pem"),
        "may not call ReadConsole",
    );
    let qemu_pid = get_qemu_pid(host, "a");
    let uid: u32 = host.run_shell(&format!("awk '/^Uid/ {{ print $3 }}' /proc/{qemu_pid}/status")).parse().unwrap();
    assert!(uid >= 1 << 30);
    assert_eq!(host.run_shell("awk '/HugePages_Total/ { print $2 }' /proc/meminfo"), "32");
    let numa_policy = host.run_shell(&format!("grep huge /proc/{qemu_pid}/numa_maps"));
    assert!(numa_policy.contains("prefer:0 ") || numa_policy.contains("prefer (many):0 "), "{numa_policy}");
    TcpStream::connect((NODE_ADDRESS, 2201)).unwrap();
    host.run_shell("ip -o link | grep 'vm-.*@lan.*UP'");
}

fn check_vm_outlives_agent(lab: &Lab, host: &Machine) {
    let (qemu_pid, function) = (get_qemu_pid(host, "a"), lab.wait_for_vm("a", "running", "")["function"].take());
    for (signal, input) in [("KILL", "1"), ("TERM", "2")] {
        let agent_pid = host.run_shell("cat /sys/fs/cgroup/vm-agent/cgroup.procs");
        host.run_shell(&format!("kill -{signal} {agent_pid}; while [ -e /proc/{agent_pid} ]; do sleep 1; done"));
        assert_eq!(lab.wait_for_vm("a", "running", "")["function"], function);
        assert_eq!(get_qemu_pid(host, "a"), qemu_pid);
        send_console_input(lab, "a", input);
        lab.wait_for_console_suffix("a", input);
    }
}

fn check_power_states(lab: &Lab, host: &mut Machine) {
    host.run_shell(&format!("kill -KILL {}", get_qemu_pid(host, "a")));
    lab.wait_for_console_suffix("a", "boots 2, clean shutdowns 0");
    lab.run_outboard("vm stop b");
    assert!(host.try_run_shell("ip -o link | grep vm-").is_err());

    // A reboot of the host shuts `a` down cleanly and restarts it, and leaves `b` stopped.
    lab.run_outboard("reboot n1");
    host.wait_for_shell();
    lab.wait_for_console_suffix("a", "boots 3, clean shutdowns 1");
    lab.wait_for_vm("b", "stopped", "");
    lab.run_outboard("vm start b");
    lab.wait_for_console_suffix("b", "boots 2, clean shutdowns 1");

    send_console_input(lab, "b", "q");
    lab.wait_for_vm("b", "stopped", "turned itself off");
    lab.run_outboard("vm start b");
    lab.wait_for_console_suffix("b", "boots 3, clean shutdowns 2");
    lab.run_outboard("vm stop --force b");
    lab.run_outboard("vm start b");
    lab.wait_for_console_suffix("b", "boots 4, clean shutdowns 2");
}

#[test]
fn vm_life_cycle() {
    let base_config = add_data_disk_key(&format_cluster("vm-host"), "DATA-1") + SHELL;
    let vm_a = format_counter_vm("a", "huge_pages = true\nvf = true\nssh_port = 2201");
    let vm_b = format_counter_vm("b", "link = 'lan'");
    let lab = Lab::new("vms", &[&base_config, &vm_a, &vm_b]);
    let disk = lab.build_disk("out", 512);
    create_blank_data_disk(&lab);
    lab.isolate_network();
    let hardware = Hardware { has_fabric_adapter: true, ..Hardware::with_args(DATA_DISK_ARGS) };
    let mut host = Machine::start(&lab, "n1", Boot::Disk(&disk), hardware);
    host.wait_for_shell();

    lab.wait_for_vm("a", "waiting", "outboard image push");
    run_expecting_failure(&mut lab.outboard_command("image push cluster.toml --name counter.img"), "qcow2");
    // The emulated firmware assigns the adapter to no NUMA node.
    host.run_shell("echo 0 >/sys/bus/pci/devices/0000:01:00.0/numa_node");
    lab.push_image("counter.img");
    ["a", "b"].iter().for_each(|vm| lab.wait_for_console_suffix(vm, "boots 1, clean shutdowns 0"));
    check_vm_resources(&lab, &host);
    check_vm_outlives_agent(&lab, &host);
    check_power_states(&lab, &mut host);

    // `a` is removed from the file and added again, and its image is replaced in between.
    let oversized_vm = format_counter_vm("c", "").replace("64MiB", "2GiB");
    lab.apply_config(&format!("{base_config}{}{oversized_vm}", vm_b.replace("64MiB", "128MiB")));
    lab.wait_for_vm("b", "running", "has changed");
    lab.wait_for_vm("c", "waiting", "2GiB");
    let is_released = "! ls /run/outboard/vms/a && grep 'HugePages_Total: *0' /proc/meminfo";
    wait_for("the resources of VM a to be released", || host.try_run_shell(is_released));
    lab.push_image("counter.img");
    lab.apply_config(&format!("{base_config}{vm_a}{vm_b}{}", get_revocations(&lab)));
    lab.wait_for_vm("a", "waiting", "earlier VM");
    lab.run_outboard("vm start a --reuse-disk");
    lab.wait_for_console_suffix("a", "boots 4, clean shutdowns 2");

    lab.run_outboard("reboot --power-off n1");
    host.wait_for_exit();
    let data_disk = lab.directory.join("data.img");
    assert!(!run_expecting_success(Command::new("dumpe2fs").arg("-h").arg(&data_disk)).contains("needs_recovery"));
    run_expecting_success(Command::new("e2fsck").arg("-fn").arg(&data_disk));
}

#[test]
fn netbooted_host_formats_only_blank_disk() {
    let lab = Lab::new("vms-netboot", &[&format_dhcp_cluster("vm-host"), &format_counter_vm("a", "")]);
    create_blank_data_disk(&lab);
    let mut used_disk = [&[0; 1 << 20][..], b"existing data"].concat();
    used_disk.resize(16 << 20, 0);
    fs::write(lab.directory.join("used.img"), &used_disk).unwrap();
    let mut server = start_server(&lab, DHCP_OPTIONS);
    let config = lab.read_config();
    let qemu_args = format!(
        "{DATA_DISK_ARGS} -drive if=none,id=used,format=raw,file=used.img -device virtio-blk-pci,drive=used,serial=USED"
    );
    let mut host = Machine::start(&lab, "n1", Boot::BiosIpxe, Hardware::with_args(&qemu_args));
    lab.run_image_build(&format!("approve n1 {}", wait_for_enrollment_code(&mut host, &mut server)));

    lab.wait_for_vm("a", "waiting", "data_disk");
    for (serial, message) in [("DATA-2", "[\"DATA-1\"]"), ("USED", "is not blank")] {
        lab.apply_config(&add_data_disk_key(&config, serial));
        lab.wait_for_vm("a", "waiting", message);
        run_expecting_failure(&mut lab.outboard_command("image push ../counter.img"), message);
    }
    assert!(fs::read(lab.directory.join("used.img")).unwrap() == used_disk);
    lab.apply_config(&add_data_disk_key(&config, "DATA-1"));
    lab.push_image("counter.img");
    lab.wait_for_console_suffix("a", "boots 1, clean shutdowns 0");

    lab.apply_config(&(lab.read_config() + &format_counter_vm("u", "firmware = 'uefi'").replace("64MiB", "256MiB")));
    // The test follows OVMF no further. Its interrupt handler writes CR8, which aborts the QEMU that emulates the host
    // if another interrupt is pending.
    lab.wait_for_vm("u", "running", "");
}

#[test]
fn guest_on_gpu_node_uses_ivshmem() {
    let lab = Lab::new("vms-both", &[&format_cluster("both"), &format_debian_vm("n1"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    disk.resize(8 << 30);
    lab.isolate_network();
    lab.serve_cuda_program();
    let mut host = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::with_args("-m 2048"));
    host.wait_for_shell();
    host.wait_for_log("initd: state partition size");
    lab.push_image("debian.qcow2");
    lab.wait_for_vm("trainer", "running", "SR-IOV");
    check_guest_output(&lab.wait_for_debian_guest());
    assert!(lab.retry_outboard("logs n1 --source gpu-serverd").contains("ivshmem"));

    lab.run_outboard("vm stop trainer");
    host.wait_for_log("trainer has shut down");
    assert_eq!(host.run_shell("ls /run/outboard/ivshmem"), "");
}

#[test]
fn upgrade_changes_role_and_keeps_vm() {
    let format_config = |role, variant| {
        let image = format!("[image]\nkernel_args = ['variant={variant}']\n");
        [&format_cluster(role), &image, SIMULATED_GPU, SHELL].concat()
    };
    let lab = Lab::new("vms-upgrade", &[&format_config("gpu-server", 0)]);
    let disk = lab.build_disk("out", 512);
    disk.resize(4 << 30);
    for variant in [2, 1] {
        lab.write_config(&(format_config("both", variant) + &format_counter_vm("a", "gpus = [{ memory = '1GiB' }]")));
        lab.run_image_build(&format!("upgrade --out {variant}"));
    }
    lab.isolate_network();
    let _host = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::with_args("-m 2048"));
    lab.wait_until_healthy();
    assert!(lab.apply_config(&lab.read_config()).contains("new image"));
    run_expecting_failure(&mut lab.outboard_command("doctor"), "role both");
    lab.run_outboard("upgrade 1");
    lab.push_image("counter.img");
    lab.wait_for_console_suffix("a", "boots 1, clean shutdowns 0");

    // The VM cannot start during the trial boot, because its only GPU server is drained.
    lab.run_outboard("upgrade 2");
    lab.wait_for_console_suffix("a", "boots 2, clean shutdowns 1");
}

#[test]
fn guest_kit_is_reinstalled_at_each_boot() {
    let config =
        format!("[cluster]\nname = 'lab'\n[[node]]\nname = 'local'\nrole = 'gpu-server'\naddress = '{HOST_ADDRESS}'\n");
    let lab = Lab::new("guest-kit", &[&config]);
    fs::write(lab.directory.join("keys.pub"), format!("\u{feff}{SSH_KEY}\r\n")).unwrap();
    let create_overlay = "create -q -f qcow2 -b ../debian.qcow2 -F qcow2 disk.qcow2";
    run_expecting_success(Command::new("qemu-img").current_dir(&lab.directory).args(create_overlay.split(' ')));
    lab.isolate_network();
    lab.serve_cuda_program();

    // The server's port changes between the boots, so the second one passes only with the new kit.
    for port in [7100, 7200] {
        lab.write_config(&format!("{config}gpu_port = {port}\n"));
        lab.run_outboard(
            "guest-kit other --out kit --ssh-keys keys.pub --user-data ../../../tests/lab/guests/user-data",
        );
        let mut server = lab.create_command("gpu-serverd", "--config cluster.toml");
        let mut server = lab.spawn("server", server.env("LD_LIBRARY_PATH", get_artifact_path("build/sim")));
        let mut qemu = create_qemu_command(&lab);
        qemu.args("-m 512 -serial stdio -monitor none -nic user,model=virtio-net-pci".split(' '));
        qemu.args(["-drive", "if=virtio,file=disk.qcow2"]);
        for image in ["seed", "kit"] {
            qemu.args(["-drive", &format!("if=virtio,format=raw,readonly=on,file=kit/{image}.img")]);
        }
        let mut guest = lab.spawn("guest", &mut qemu);
        guest.log.expect_line(GUEST_DONE);
        check_guest_output(&guest.log.read_all());
        server.log.expect_line("other");
    }
}
