//! What `image-build` writes and what it refuses. These tests boot no machine.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use outboard_lab::{Lab, config::format_cluster};
use outboard_test_support::{isolated_command, run_expecting_failure, run_expecting_success};

fn list_file_names(directory: &Path) -> Vec<String> {
    let entries = directory.read_dir().unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn builds_are_reproducible() {
    let lab = Lab::new("reproducible", &[&format_cluster("gpu-server")]);
    lab.run_image_build("disk --out first");
    lab.run_image_build("netboot --out first");
    // The second build repeats every step from a copy of the packages, with another umask and time zone.
    let script = r#"mkdir -p cache/entries; cp -r ../cache/entries/debian-* cache/entries; umask 077
        for kind in disk netboot; do TZ=Asia/Tokyo "$1" $kind --config cluster.toml --cache cache --out second; done
        diff -rq first second
        rm -r cache first second"#;
    let mut shell = isolated_command("sh");
    shell.args(["-ec", script, "sh"]).arg(lab.program_directory.join("image-build"));
    run_expecting_success(shell.current_dir(&lab.directory));
}

#[test]
fn plain_image_is_minimal() {
    let lab = Lab::new("plain", &[&format_cluster("gpu-server")]);
    let disk = lab.build_disk("out", 512);
    assert_eq!(disk.path.metadata().unwrap().permissions().mode() & 0o077, 0, "the image contains a private key");
    let keys = disk.run_mtools("mdir", &["-/", "-b", "::/keys"]);
    assert_eq!(keys.split_whitespace().collect::<Vec<_>>(), ["::/keys/nodes/", "::/keys/nodes/n1.pem"]);

    let components = fs::read_to_string(lab.directory.join("out/n1.components.txt")).unwrap();
    for prefix in
        ["outboard 0.", "linux-image-6.", "libc6 2.", "dbus-daemon 1.", "firmware-qlogic 2", "systemd-boot-efi 2"]
    {
        assert!(components.lines().any(|line| line.starts_with(prefix)), "{prefix} is not in:\n{components}");
    }

    lab.run_image_build("unpack --out root");
    let root = lab.directory.join("root/n1");
    assert_eq!(list_file_names(&root.join("usr/bin")), ["dbus-daemon", "gpu-serverd", "kmod", "noded", "outboard"]);
    assert!(!list_file_names(&root.join("usr/lib/x86_64-linux-gnu")).iter().any(|name| name.starts_with("libcuda")));
    assert!(root.join("usr/lib/firmware/intel/ice/ddp/ice.pkg").is_file());
}

#[test]
fn invalid_input_is_named() {
    let base_config = format_cluster("gpu-server");
    let lab = Lab::new("invalid-input", &[&base_config]);
    let expect_failure = |arguments, message| run_expecting_failure(&mut lab.image_build_command(arguments), message);
    expect_failure("disk --node n2 --out out", "n2");
    expect_failure("approve n1 1234", "invalid enrollment code");
    expect_failure("serve --interface absent0", "absent0");
    fs::write(lab.directory.join("empty.run"), "").unwrap();
    for (fragment, message) in [
        ("[image]\nmodules = [\"mlx9_core\"]", "mlx9_core"),
        ("[image]\nkernel_args = [\"outboard.root=ram\"]", "outboard.root"),
        ("[image]\nnvidia = \"absent.run\"", "absent.run"),
        ("[image]\nnvidia = \"empty.run\"", "is not an NVIDIA .run installer"),
        ("[image]\nfiles = { \"/opt/a\" = \"absent\" }", "absent"),
        ("[image]\nfiles = { \"/var/a\" = \"cluster.toml\" }", "/var/a"),
        ("[image]\nfiles = { \"/opt/keys\" = \"keys\" }", "the cluster's keys"),
        ("[image]\nfiles = { \"/bin/noded\" = \"cluster.toml\" }", "already has a different entry at /usr/bin/noded"),
        ("[image]\nfiles = { \"/opt/ctl\" = \"/usr/bin/swtpm\" }", "add its Debian package to image.packages"),
        ("[[service]]\nname = \"sm\"\ncommand = [\"/opt/sm\"]", "runs /opt/sm, which is not in the image"),
    ] {
        lab.write_config(&format!("{base_config}{fragment}\n"));
        expect_failure("disk --out out", message);
    }
    assert_eq!(list_file_names(&lab.directory.join("out")), [""; 0]);
}

#[test]
fn revoked_keys_are_refused() {
    let lab = Lab::new("revoked-keys", &[&format_cluster("gpu-server")]);
    lab.run_outboard("key node n1");
    for (key, arguments) in [
        ("keys/nodes/n1.pem", "disk --out out"),
        ("keys/admin.pem", "upgrade --out out"),
        ("keys/signer.pem", "serve --interface absent0"),
    ] {
        lab.run_outboard(&format!("key revoke {key}"));
        run_expecting_failure(&mut lab.image_build_command(arguments), &format!("{key} is revoked"));
    }
    assert!(!lab.directory.join("out/n1.img").exists());
}
