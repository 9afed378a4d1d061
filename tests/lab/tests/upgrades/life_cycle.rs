//! One GPU server through successful and failed upgrades.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use outboard_lab::{Boot, Hardware, Lab, Machine, try_run, wait_for};
use outboard_test_support::{get_artifact_path, run_expecting_failure};

use crate::variants::{build_upgrade, write_variant_config};

#[test]
fn node_keeps_only_healthy_image() {
    let lab = Lab::new("upgrades", &[]);
    write_variant_config(&lab, "0", "");
    let disk = lab.build_disk("out", 512);
    build_upgrade(&lab, "good", "1", "");
    build_upgrade(&lab, "no-network", "2", "kernel_args = ['module_blacklist=virtio_net']");
    build_upgrade(&lab, "next", "2", "");

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::default());
    machine.wait_for_shell();
    let boot_id = lab.wait_until_healthy()["boot_id"].take();
    check_invalid_images(&lab, &machine);
    check_running_program_blocks_upgrade(&lab, &machine);
    check_revoked_tenant(&lab);
    assert_eq!(lab.wait_until_healthy()["boot_id"], boot_id);

    let assert_variant = |machine: &Machine, expected: &str| {
        lab.wait_until_healthy();
        assert_eq!(machine.run_shell("cat /etc/variant"), expected);
        assert_eq!(lab.get_slots()[0]["state"], "good");
        // This also shows that the server is no longer drained.
        lab.run_cuda_program();
    };
    print!("{}", lab.run_outboard("upgrade good"));
    assert_variant(&machine, "1");
    assert!(lab.run_outboard("upgrade good").contains("already"));

    let mut failing_upgrade = lab.outboard_command("upgrade no-network --trial-seconds 30");
    run_expecting_failure(&mut failing_upgrade, "failed its trial boot (the node never responded)");
    machine.console().expect_anywhere("trial boot was not confirmed within 30 s");
    assert_variant(&machine, "1");
    assert_eq!(lab.get_slots()[1]["state"], "failed");
    run_expecting_failure(&mut lab.outboard_command("rollback n1"), "no image to roll back to");

    lab.run_outboard("upgrade next");
    assert_variant(&machine, "2");
    print!("{}", lab.run_outboard("rollback"));
    assert_variant(&machine, "1");
    assert!(lab.run_outboard("rollback").contains("No node runs the newest"));
    print!("{}", lab.run_outboard("upgrade --list"));
    lab.run_outboard("support --out support.tar.gz");
}

/// An image that is refused leaves both slots unchanged.
fn check_invalid_images(lab: &Lab, machine: &Machine) {
    let (slots_before, valid_file) =
        (lab.get_slots(), fs::read(lab.directory.join("good/gpu-server.upgrade")).unwrap());
    let assert_refused = |bytes: &[u8], message| {
        fs::write(lab.directory.join("bad.upgrade"), bytes).unwrap();
        run_expecting_failure(&mut lab.outboard_command("upgrade bad.upgrade"), message);
    };
    let mut corrupt_file = valid_file.clone();
    corrupt_file[1 << 20] ^= 1;
    assert_refused(&corrupt_file, "root is corrupt");
    let find_offset = |text: &[u8]| valid_file.windows(text.len()).position(|window| window == text).unwrap();
    let unsigned_file = [&valid_file[..find_offset(b"-----BEGIN")], &valid_file[find_offset(b"\"}\n")..]].concat();
    assert_refused(&unsigned_file, "not signed by an admin");

    machine.wait_for_log("initd: state partition size");
    assert!(machine.try_run_shell("dd if=/dev/zero of=/var/filler bs=1M").unwrap_err().contains("No space left"));
    assert_refused(&valid_file, "state partition");
    machine.run_shell("rm /var/filler; sync");
    assert_eq!(lab.get_slots(), slots_before);
}

/// The program also survives a restart of `gpu-serverd`, and still blocks the drain afterwards.
fn check_running_program_blocks_upgrade(lab: &Lab, machine: &Machine) {
    let mut command = lab.outboard_command("run --");
    command.arg(get_artifact_path("build/programs/hold")).arg("16").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut program = command.spawn().unwrap();
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    let mut launch_kernel = || {
        writeln!(program.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(lines.next().unwrap(), "cudaSuccess");
    };

    machine.run_shell(&format!("kill -KILL {}", lab.get_service_pid("gpu-serverd").unwrap()));
    machine.wait_for_log("initd: gpu-serverd was killed by SIGKILL");
    lab.wait_until_healthy();
    launch_kernel();
    run_expecting_failure(&mut lab.outboard_command("upgrade good --drain-seconds 2"), "still in use");
    launch_kernel();
    assert!(program.wait().unwrap().success());
}

fn check_revoked_tenant(lab: &Lab) {
    lab.run_outboard("key revoke keys/tenant.pem");
    lab.apply_config(&lab.read_config());
    wait_for("gpu-serverd to refuse the key", || {
        match try_run(lab.outboard_command("run --").arg(get_artifact_path("build/programs/demo"))) {
            Err(output) if output.contains("revoked") => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
    fs::remove_file(lab.directory.join("keys/tenant.pem")).unwrap();
    lab.run_outboard("key tenant tenant --out keys/tenant.pem");
}
