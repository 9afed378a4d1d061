//! Rolling upgrades over slots that are plain files. The test acts as the boot loader.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use outboard_appliance::control::Request;
use outboard_appliance::slots::{BootState, Entry, Label, RUNNING_LINK, Slot};
use outboard_identity::Identity;
use outboard_test_support::wait_until;
use outboard_upgrade::{Header, Manifest, Part};

use crate::machine::Machine;
use crate::sandbox::{Sandbox, assert_contains, build_cluster_text, combine_output, run_in_sandbox};

const IMAGE: &str = "11111111-0000-0000-0000-000000000000";

fn flash_slots(machine: &Machine) {
    let entry = Entry { slot: Slot::A, number: 1, state: BootState::Good };
    let label = Label { image: Default::default(), built: 0, version: "1".into() };
    for (path, bytes) in [
        (format!("boot/{}", entry.path().display()), entry.text().into_bytes()),
        (format!("boot/{}", Slot::A.kernel_path()), Vec::new()),
        ("run/initd/slots/a".to_owned(), label.encode()),
        ("run/initd/slots/b".to_owned(), vec![0; 8192]),
    ] {
        fs::create_dir_all(machine.root.join(&path).parent().unwrap()).unwrap();
        fs::write(machine.root.join(path), bytes).unwrap();
    }
    symlink("a", machine.root.join("run/initd/slots").join(RUNNING_LINK)).unwrap();
}

/// Waits for the node to ask for a reboot with slot B on trial, and starts it from `slot`.
fn complete_reboot(machine: &mut Machine, slot: Slot) {
    wait_until("the reboot", || machine.has_initd_request(&Request::Reboot));
    machine.stop();
    let (boot, link) = (machine.root.join("boot"), machine.root.join("run/initd/slots").join(RUNNING_LINK));
    let pending = Entry { slot: Slot::B, number: 2, state: BootState::Pending(900) };
    fs::rename(boot.join(pending.path()), boot.join(Entry { state: BootState::Attempted(900), ..pending }.path()))
        .unwrap();
    fs::remove_file(&link).and_then(|()| symlink(slot.name(), link)).unwrap();
    fs::write(machine.root.join("boot_id"), "another").unwrap();
    machine.start();
}

fn write_upgrade_file(sandbox: &Sandbox, signer: &str) {
    let part = Part::from_reader(&b"part"[..]).unwrap();
    let (image, version, role) = (IMAGE.into(), "2".into(), "vm-host".into());
    let manifest = Manifest { image, version, built: 1, role, secure_boot: None, root: part.clone(), kernel: part };
    let mut header = Header { manifest: manifest.encode(), signature: String::new() };
    header.signature =
        Identity::load(&sandbox.keys().dir().join(signer)).unwrap().sign(&header.signed_bytes()).unwrap();
    fs::write(sandbox.dir.path().join("vm-host.upgrade"), header.encode() + "partpart").unwrap();
}

#[test]
fn rolling_upgrade_stops_at_first_failure() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(4).replace("gpu-server", "vm-host"));
        let [_netbooted, mut good, mut bad, last] = [1, 2, 3, 4].map(|number| Machine::boot(sandbox, number));
        [&good, &bad, &last].into_iter().for_each(flash_slots);
        write_upgrade_file(sandbox, "nodes/n1.pem");
        sandbox.run_expecting_failure("upgrade .", "n2: the image is not signed by an admin");

        write_upgrade_file(sandbox, "admin.pem");
        let upgrade =
            sandbox.create_command("upgrade .").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        complete_reboot(&mut good, Slot::B);
        complete_reboot(&mut bad, Slot::A);
        let output = upgrade.wait_with_output().unwrap();
        assert!(!output.status.success());
        for line in ["n1: skipped", "n2: runs 11111111", "n3: 11111111 failed its trial", "Stopping before n4"] {
            assert_contains(&combine_output(&output), line);
        }
        let list = sandbox.run("upgrade --list").split_whitespace().collect::<Vec<_>>().join(" ");
        for row in ["n1 netbooted", "n2 b (running) good 11111111", "n3 b failed 11111111", "n4 b empty"] {
            assert_contains(&list, row);
        }
        assert!(!last.has_initd_request(&Request::Reboot));
    });
}
