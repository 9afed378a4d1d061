//! What 0.1.0 leaves in an operator's cluster directory.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use outboard_compat::{Values, read_fixture};
use outboard_test_support::{retry_until_ok, run_and_capture, run_expecting_success};

use crate::sandbox::{NODE_ADDRESS, kill_and_wait, run_in_sandbox};

#[test]
fn cluster_files_are_valid() {
    run_in_sandbox(|sandbox| {
        for name in ["every-key", "init", "lab", "rack", "single-node"] {
            let arguments = format!("config check ../cluster-files/{name}.toml");
            run_expecting_success(&mut sandbox.create_command("outboard", &arguments));
        }
    });
}

#[test]
fn keys_are_listed() {
    run_in_sandbox(|sandbox| sandbox.expect_json("key-list", "key list", Values::AllExcept(&["place", "holder"])));
}

#[test]
fn root_key_issues_identities() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        run_expecting_success(&mut sandbox.create_command("outboard", "key reader new --out new.pem"));
        sandbox.run_outboard("config get n1 --identity new.pem");
    });
}

#[test]
fn netboot_files_and_approvals_are_served() {
    run_in_sandbox(|sandbox| {
        sandbox.add_node_address();
        // Only the HTTP side is tested, so the boot loaders are empty and dnsmasq is a stub.
        let files = sandbox.directory.join("operator/netboot");
        for (name, text) in [("undionly.kpxe", ""), ("snponly.efi", ""), ("dnsmasq", "#!/bin/sh\nexec sleep 3600\n")] {
            fs::write(files.join(name), text).unwrap();
            fs::set_permissions(files.join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let mut command = sandbox.create_command("image-build", "serve --interface eth0 --files netboot");
        let server = sandbox.spawn("serve", command.env("PATH", format!("{}:/usr/bin:/bin", files.display())));
        let send_request = |path: &str, options: &[&str]| {
            let mut curl = Command::new("curl");
            curl.args(["-sS", "--fail-with-body", "--noproxy", "*", &format!("http://{NODE_ADDRESS}:7480/{path}")])
                .args(options);
            retry_until_ok(path, || run_and_capture(&mut curl).map_err(|(stdout, stderr)| stdout + &stderr)).0
        };

        let manifest: serde_json::Value =
            serde_json::from_str(&read_fixture("operator/netboot/both/boot.json")).unwrap();
        let enroll_argument = format!("outboard.enrol=http://{NODE_ADDRESS}:7480/enrol/n1");
        let script = send_request("node/n1/boot.ipxe", &[]);
        assert!(
            script.contains(manifest["cmdline"].as_str().unwrap()) && script.contains(&enroll_argument),
            "{script}"
        );
        let chain = send_request("enrol/n1", &["--data-binary", &read_fixture("enrollment-request.json")]);
        assert!(chain.starts_with("-----BEGIN CERTIFICATE-----"), "the approved request got {chain:?}");
        kill_and_wait(server);
    });
}
