//! What a 0.1.0 node has on its disk.

use std::{fs, io::Write, process::Command};

use outboard_compat::{Values, get_fixture_path, is_superset, read_fixture};
use outboard_test_support::{
    get_artifact_path, isolated_command, retry_until_ok, run_and_capture, run_expecting_success,
};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, kill_and_wait, read_output_line, run_in_sandbox};

const ALL_VALUES: Values = Values::AllExcept(&[]);
const LEASE_FILE: &str = "/var/lib/outboard/gpus.n1/leases.json";
/// The magic number, the version and the length of the JSON that follows.
const RECORD_HEADER_SIZE: usize = 16;

fn get_json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_outboard(&format!("{arguments} --json"))).unwrap()
}

#[test]
fn stored_config_is_loaded() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        sandbox.expect_json("config-get", "config get n1", ALL_VALUES);
        // Other nodes accept the config only with its signature, and the digests tell them which texts are older.
        let stored: Value = serde_json::from_str(&read_fixture("node/var/lib/outboard/config.json")).unwrap();
        let call = "busctl call org.outboard.Node1 /org/outboard/Node1 org.outboard.Node1 GetConfig --json=short";
        let reply: Value = serde_json::from_str(&sandbox.run_outboard(&format!("bus n1 -- {call}"))).unwrap();
        assert_eq!(reply["data"][0][2], stored["good"]["signature"]);
        assert_eq!(reply["data"][2], stored["earlier"]);
    });
}

#[test]
fn stored_revocation_is_enforced() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        sandbox.run_outboard("status");
        // The CLI's own copy of the file lacks the revocation, so only the node can refuse the key.
        let config = read_fixture("operator/cluster.toml");
        fs::write(sandbox.directory.join("operator/cluster.toml"), config.split("[[revoked]]").next().unwrap())
            .unwrap();
        let mut command = sandbox.create_command("outboard", "config get n1 --identity keys/admin-former.pem");
        let (_, stderr) = run_and_capture(&mut command).unwrap_err();
        assert!(stderr.contains("revoked"), "{stderr}");
    });
}

#[test]
fn previous_boot_log_is_read() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let parse_lines = |text: &str| text.lines().flat_map(serde_json::from_str).collect::<Vec<Value>>();
        let released = parse_lines(&read_fixture("node/var/lib/outboard/logs/current"));
        let actual = parse_lines(&sandbox.run_outboard("logs n1 --previous --json"));
        assert_eq!(released.len(), 14);
        assert!(is_superset(&json!(actual), &json!(released), ALL_VALUES), "{actual:?}");
    });
}

#[test]
fn renewed_certificate_is_used() {
    run_in_sandbox(|sandbox| {
        fs::copy(get_fixture_path("node/renewed.crt"), "/boot/keys/renewed.crt").unwrap();
        sandbox.start_noded();
        assert_eq!(get_json(sandbox, "key list --nodes")[0]["expires"], "2168-05-29");
    });
}

#[test]
fn slots_and_boot_entries_are_read() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        sandbox.expect_json("upgrade-list", "upgrade --list", ALL_VALUES);

        let pending_entry = "/boot/loader/entries/outboard-a-3+1.conf";
        fs::copy(get_fixture_path("node/slots/outboard-a-3+1.conf"), pending_entry).unwrap();
        assert_eq!(get_json(sandbox, "upgrade --list")[0]["slots"][0]["state"], "trial");

        // systemd-boot renames the entry when it starts the trial.
        fs::rename(pending_entry, "/boot/loader/entries/outboard-a-3+0-1.conf").unwrap();
        fs::remove_file("/boot/loader/entries/outboard-a-1.conf").unwrap();
        assert_eq!(get_json(sandbox, "upgrade --list")[0]["slots"][0]["state"], "failed");
    });
}

#[test]
fn upgrade_header_is_accepted() {
    run_in_sandbox(|sandbox| {
        // A node refuses the image that it is running, which is in slot B.
        fs::remove_file("/run/initd/slots/running").unwrap();
        std::os::unix::fs::symlink("a", "/run/initd/slots/running").unwrap();
        sandbox.start_noded();
        sandbox.run_outboard("status");

        // The fixture has no payload, so reading it fails only at the first checksum.
        let (_, stderr) =
            run_and_capture(&mut sandbox.create_command("outboard", "upgrade both.upgrade.header")).unwrap_err();
        assert!(stderr.contains("root") && stderr.contains("incomplete"), "{stderr}");

        let header = read_fixture("operator/both.upgrade.header");
        let header: Value = serde_json::from_str(header.lines().nth(1).unwrap()).unwrap();
        let call = "bus n1 -- busctl call -- org.outboard.Upgrade1 /org/outboard/Upgrade1 org.outboard.Upgrade1 BeginUpgrade ss";
        let arguments = ["manifest", "signature"].map(|key| header[key].as_str().unwrap());
        run_expecting_success(sandbox.create_command("outboard", call).args(arguments));
    });
}

#[test]
fn lease_files_are_loaded() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let whole_gpu = read_fixture("lease-files/whole-gpu.json");
        // Each file, with the `closed` value that its drains give the two GPUs.
        for (text, expected_closed) in [
            (read_fixture("node/var/lib/outboard/gpus.n1/leases.json"), json!(["draining", "draining"])),
            (read_fixture("lease-files/vm.json"), json!([null, null])),
            (
                whole_gpu.replace(r#""kind":"whole""#, r#""kind":{"mig":{"profile":"7g.80gb"}}"#),
                json!([null, "drained"]),
            ),
            (whole_gpu, json!([null, "drained"])),
        ] {
            fs::write(LEASE_FILE, &text).unwrap();
            let server = sandbox.start_gpu_server();
            let (released, leases) = (serde_json::from_str::<Value>(&text).unwrap(), get_json(sandbox, "gpu leases"));
            assert!(is_superset(&leases, &released["leases"], ALL_VALUES), "{leases} lacks a lease of {text}");
            let gpus = get_json(sandbox, "gpu list");
            assert_eq!(json!([gpus[0]["closed"], gpus[1]["closed"]]), expected_closed, "{text}");
            kill_and_wait(server);
        }
    });
}

#[test]
fn worker_record_is_adopted() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let server = sandbox.start_gpu_server();
        let mut program = sandbox.start_leased_program();
        kill_and_wait(server);

        // The released record replaces the running worker's, with that worker's process and this boot's ID.
        let parse_record = |bytes: &[u8]| serde_json::from_slice::<Value>(&bytes[RECORD_HEADER_SIZE..]).unwrap();
        let paths = fs::read_dir("/var/lib/outboard/gpus.n1/workers").unwrap().map(|entry| entry.unwrap().path());
        let mut records = paths.filter(|path| path.extension().is_some_and(|extension| extension == "record"));
        let path = records.find(|path| parse_record(&fs::read(path).unwrap())[1]["is_program"] == true).unwrap();
        let released_bytes = fs::read(get_fixture_path("worker.record")).unwrap();
        let (mut record, current) = (parse_record(&released_bytes), parse_record(&fs::read(&path).unwrap()));
        assert!(is_superset(&current, &record, Values::None), "0.1.0 could not read {current} after a downgrade");
        (record[0], record[1]["process"]) = (current[0].clone(), current[1]["process"].clone());
        let body = record.to_string().into_bytes();
        let length = u32::try_from(body.len()).unwrap().to_le_bytes();
        fs::write(path, [&released_bytes[..RECORD_HEADER_SIZE - length.len()], &length, &body].concat()).unwrap();

        let server = sandbox.start_gpu_server();
        let expected = json!([{"holder": "job", "usage": {"programs": 1}}]);
        retry_until_ok("the worker to be adopted", || {
            let leases = get_json(sandbox, "gpu leases");
            if is_superset(&leases, &expected, ALL_VALUES) { Ok(()) } else { Err(leases) }
        });
        writeln!(program.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(read_output_line(&mut program), "cudaSuccess");
        [program, server].into_iter().for_each(kill_and_wait);
    });
}

#[test]
fn vm_directories_are_reused() {
    run_in_sandbox(|sandbox| {
        // Without the image, the agent cannot replace a disk that it fails to find.
        fs::remove_file("/var/lib/outboard/vms.1/images/counter.img").unwrap();
        sandbox.start_noded();
        let agent = sandbox.start_vm_agent();
        sandbox.expect_json("vm-list", "vm list", Values::AllExcept(&["detail"]));
        // The agent looks for /dev/kvm, which the sandbox lacks, once it has the disk, the identity and the user data.
        let detail = get_json(sandbox, "vm list")[0]["detail"].to_string();
        assert!(detail.contains("KVM"), "{detail}");
        kill_and_wait(agent);
        for file in ["running/disk.qcow2", "running/tenant.pem", "running/user-data", "stopped/disk.qcow2"] {
            let path = format!("var/lib/outboard/vms.1/vms/{file}");
            run_expecting_success(Command::new("cmp").arg(format!("/{path}")).arg(get_fixture_path("node").join(path)));
        }
    });
}

#[test]
fn client_file_selects_server_and_lease() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let server = sandbox.start_gpu_server();
        sandbox.run_outboard("gpu leases");
        let operator_directory = sandbox.directory.join("operator");
        fs::copy(operator_directory.join("keys/tenant.pem"), operator_directory.join("tenant.pem")).unwrap();
        // The server is draining, so it accepts the program only under the lease that the file names.
        let mut program = isolated_command(get_artifact_path("build/programs/demo"));
        program.env("OUTBOARD_CLIENT", operator_directory.join("client.toml"));
        assert!(run_expecting_success(program.env("LD_LIBRARY_PATH", get_artifact_path("dist/lib"))).contains("PASS"));
        kill_and_wait(server);
    });
}
