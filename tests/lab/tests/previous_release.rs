//! Upgrading from release 0.1.0 and rolling back, with that release's own programs on the other side.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{HOST_ADDRESS, SIMULATED_GPU, format_cluster, format_counter_vm},
    wait_for,
};
use outboard_test_support::{get_artifact_path, run_expecting_failure};
use serde_json::Value;

/// Returns one cluster twice: with the programs of 0.1.0, which create its keys, and with today's.
fn create_labs(name: &str, config_fragments: &[&str]) -> [Lab; 2] {
    let previous =
        Lab::with_programs(&get_artifact_path("build/lab/previous-release/dist/bin"), name, config_fragments);
    let current = Lab { program_directory: get_artifact_path("dist/bin"), ..previous.clone() };
    [previous, current]
}

/// Waits until `holder` has a lease with `program_count` running programs, and returns the lease's ID.
#[track_caller]
fn wait_for_lease(lab: &Lab, holder: &str, program_count: u32) -> Value {
    wait_for(&format!("the lease of {holder}"), || {
        let text = lab.retry_outboard("gpu leases --json");
        let mut leases = serde_json::from_str::<Vec<Value>>(&text).unwrap().into_iter();
        let lease = leases.find(|lease| lease["holder"] == holder && lease["usage"]["programs"] == program_count);
        lease.map(|lease| lease["id"].clone()).ok_or(text)
    })
}

#[test]
fn node_is_upgraded_and_rolled_back() {
    let vm = format_counter_vm("a", "gpus = [{ memory = '1GiB' }]");
    let [previous, current] = create_labs("release-node", &[&format_cluster("both"), &vm, SIMULATED_GPU]);
    let disk = previous.build_disk("out", 512);
    disk.resize(4 << 30);
    current.run_image_build("upgrade --out next");
    current.isolate_network();
    let _machine = Machine::start(&current, "n1", Boot::Disk(&disk), Hardware::with_args("-m 2048"));
    previous.wait_until_healthy();
    previous.push_image("counter.img");
    previous.retry_outboard("gpu lease job --gpu-memory 4GiB");
    let released_image = previous.get_slots()[0]["image"].take();

    // Today's tools operate the node, whichever release it runs, and the VM keeps its disk and gets its GPU.
    let check_node = |boot_count: u32| {
        current.wait_for_console_suffix("a", &format!("boots {boot_count}, clean shutdowns {}", boot_count - 1));
        wait_for_lease(&current, "a", 0);
        assert_eq!(current.wait_until_healthy()["config_number"], boot_count - 1);
        assert_eq!(current.retry_outboard("config get n1"), current.read_config());
        current.apply_config(&format!("{}# Applied in boot {boot_count}.\n", current.read_config()));
        current.retry_outboard("doctor");
    };
    check_node(1);
    run_expecting_failure(&mut current.outboard_command("upgrade next --drain-seconds 2"), "still in use");
    wait_for_lease(&current, "job", 0);
    current.run_outboard("gpu release job");

    print!("{}", current.run_outboard("upgrade next"));
    check_node(2);
    assert_ne!(current.get_slots()[0]["image"], released_image);
    current.run_cuda_program();

    print!("{}", current.run_outboard("rollback"));
    check_node(3);
    assert_eq!(current.get_slots()[0]["image"], released_image);
    previous.run_cuda_program();
}

#[test]
fn worker_and_lease_outlive_daemon_upgrade() {
    let config =
        format!("[cluster]\nname = 'lab'\n[[node]]\nname = 'local'\nrole = 'gpu-server'\naddress = '{HOST_ADDRESS}'\n");
    let [previous, current] = create_labs("release-daemon", &[&config]);
    current.isolate_network();
    let start_server = |lab: &Lab, name: &str| {
        let mut command = lab.create_command("gpu-serverd", "--config cluster.toml");
        lab.spawn(name, command.env("LD_LIBRARY_PATH", get_artifact_path("build/sim")))
    };
    let mut server = start_server(&previous, "released");
    previous.retry_outboard("gpu lease job --gpu-memory 4GiB");
    let mut command = previous.outboard_command("run --lease job --");
    command.arg(get_artifact_path("build/programs/hold")).arg("16").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut program = command.spawn().unwrap();
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    let lease_id = wait_for_lease(&previous, "job", 1);

    for (lab, name) in [(&current, "upgraded"), (&previous, "downgraded")] {
        server.kill();
        server = start_server(lab, name);
        assert_eq!(wait_for_lease(lab, "job", 1), lease_id);
        writeln!(program.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(lines.next().unwrap(), "cudaSuccess");
        // This makes the daemon write the lease file in its own format.
        lab.run_outboard(&format!("gpu lease {name} --gpu-memory 1GiB"));
    }
    wait_for_lease(&previous, "upgraded", 0);
    assert!(program.wait().unwrap().success());
}
