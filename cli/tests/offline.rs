//! The commands that need no node.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use outboard_identity::{Certificate, Identity, Peer, Role};
use outboard_test_support::{get_artifact_path, isolated_command, run_expecting_failure, run_expecting_success};
use serde_json::Value;
use tempfile::TempDir;

const VM_TABLES: &str =
    "[[node]]\nname = 'host'\nrole = 'vm-host'\n[[vm]]\nname = 'alice'\nhost = 'host'\nimage = 'i'\n";

/// A directory in which `outboard init` has run.
struct ClusterDirectory(TempDir);

impl ClusterDirectory {
    fn new() -> Self {
        let directory = Self(TempDir::new().unwrap());
        directory.run("init . --name lab");
        directory
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.get_path(name), contents).unwrap();
    }

    fn read_config(&self) -> String {
        fs::read_to_string(self.get_path("cluster.toml")).unwrap()
    }

    /// Spaces separate the arguments.
    fn create_command(&self, arguments: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(arguments.split(' ')).current_dir(&self.0).env("OUTBOARD_CONFIG", "cluster.toml");
        command
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        run_expecting_success(&mut self.create_command(arguments))
    }

    #[track_caller]
    fn run_expecting_failure(&self, arguments: &str, expected_message: &str) -> String {
        run_expecting_failure(&mut self.create_command(arguments), expected_message)
    }
}

/// Returns an address that refuses connections. No other test can bind it while the streams are open.
fn reserve_closed_port() -> (SocketAddr, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (address, [TcpStream::connect(address).unwrap(), listener.accept().unwrap().0])
}

#[test]
fn init_writes_valid_cluster() {
    let cluster = ClusterDirectory::new();
    cluster.run("init a/b --name other");
    for arguments in ["config check a/b/cluster.toml", "config check --config a/b/cluster.toml"] {
        assert_eq!(cluster.run(arguments), "The file is valid: cluster other, with local.\n");
    }
}

#[test]
fn init_never_overwrites() {
    ClusterDirectory::new().run_expecting_failure("init .", "never overwritten");
}

#[test]
fn template_examples_are_valid() {
    let cluster = ClusterDirectory::new();
    let uncomment = |part: &str| part.split_once("#\n").map_or(part.into(), |(_, example)| example.replace("# ", ""));
    cluster.write_file("more.toml", cluster.read_config().split("\n\n").map(uncomment).collect::<Vec<_>>().join("\n"));
    assert!(cluster.run("config check more.toml").contains("local, gpu1"));
}

#[test]
fn check_reports_every_error() {
    let cluster = ClusterDirectory::new();
    cluster.write_file("bad.toml", "[cluster]\nname = 'A'\n[[node]]\nname = 'a'\nrole = 'gpu'\n");
    assert!(
        cluster.run_expecting_failure("config check bad.toml", "line 2: cluster.name").contains("line 5: node.role")
    );
    let json = cluster.run_expecting_failure("config check bad.toml --json", "problems");
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["problems"][1]["line"], 5);
}

#[test]
fn check_rejects_non_text_input() {
    let cluster = ClusterDirectory::new();
    cluster.write_file("utf16.toml", b"\xff\xfe[\0");
    cluster.run_expecting_failure("config check utf16.toml", "save it as UTF-8");
    cluster.run_expecting_failure("config check /dev/zero", "larger than");
}

#[test]
fn check_rejects_missing_user_data() {
    let cluster = ClusterDirectory::new();
    cluster.write_file("cluster.toml", cluster.read_config() + VM_TABLES + "user_data = 'absent.yaml'\n");
    cluster.run_expecting_failure("config check", "vm.user_data: cannot use");
}

#[test]
fn key_issues_identity() {
    let cluster = ClusterDirectory::new();
    cluster.run("key tenant team-a --days 30");
    let identity = Identity::load(&cluster.get_path("keys/tenant-team-a.pem")).unwrap();
    assert_eq!(identity.peer(), &Peer::new("team-a".parse().unwrap(), Role::Tenant));
    assert_eq!(identity.certificate().unwrap().remaining_validity().as_secs() / 86400, 29);
}

#[test]
fn node_key_needs_entry() {
    ClusterDirectory::new().run_expecting_failure("key node locale", "did you mean `local`?");
}

#[test]
fn key_is_revocable_without_its_file() {
    let cluster = ClusterDirectory::new();
    let fingerprints = ["laptop.pem", "desktop.pem"].map(|name| {
        cluster.run(&format!("key tenant alice --out {name}"));
        let fingerprint = Certificate::load(&cluster.get_path(name)).unwrap().fingerprint;
        fs::remove_file(cluster.get_path(name)).unwrap();
        fingerprint
    });
    assert_eq!(cluster.run("key list").matches("alice (tenant)").count(), 2);
    cluster.run("key revoke --name alice");
    assert!(fingerprints.iter().all(|fingerprint| cluster.read_config().contains(fingerprint)));
}

#[test]
fn ambiguous_name_is_not_revoked() {
    let cluster = ClusterDirectory::new();
    cluster.run("key tenant local");
    cluster.run_expecting_failure("key revoke --name local", "--role");
    cluster.run("key revoke --name local --role tenant");
    assert_eq!(cluster.read_config().matches("[[revoked]]").count(), 1);
}

#[test]
fn root_cannot_be_revoked() {
    let cluster = ClusterDirectory::new();
    cluster.run_expecting_failure("key revoke keys/authority.pem", "the cluster's root");
    fs::remove_file(cluster.get_path("keys/authority.pem")).unwrap();
    let fingerprint = Certificate::load(&cluster.get_path("keys/root.crt")).unwrap().fingerprint;
    cluster.run_expecting_failure(&format!("key revoke {fingerprint}"), "the cluster's root");
}

#[test]
fn admin_cannot_apply_own_revocation() {
    let cluster = ClusterDirectory::new();
    cluster.run("key revoke keys/admin.pem");
    cluster.run_expecting_failure("config apply", "revokes your own key");
}

#[test]
fn guest_never_gets_revoked_key() {
    let cluster = ClusterDirectory::new();
    cluster.run("key tenant guest");
    cluster.run("key revoke keys/tenant-guest.pem");
    cluster.run_expecting_failure("guest-kit guest --out kit", "tenant-guest.pem is revoked");
}

#[test]
fn vm_never_gets_tenant_key() {
    let cluster = ClusterDirectory::new();
    cluster.run("key tenant alice");
    cluster.write_file("cluster.toml", cluster.read_config() + VM_TABLES);
    fs::remove_file(cluster.get_path("keys/authority.pem")).unwrap();
    cluster.run_expecting_failure("guest-kit alice --out kit", "vms/alice.pem is missing");
}

#[test]
fn key_for_vm_is_marked() {
    let cluster = ClusterDirectory::new();
    cluster.write_file("cluster.toml", cluster.read_config() + VM_TABLES);
    cluster.run("key tenant alice");
    assert!(Identity::load(&cluster.get_path("keys/tenant-alice.pem")).unwrap().peer().is_vm);
}

#[test]
fn backup_round_trips() {
    let cluster = ClusterDirectory::new();
    cluster.run("config backup backup.tar.gz");
    cluster.run("config restore backup.tar.gz copy");
    for name in ["cluster.toml", "keys/authority.pem", "keys/nodes/local.pem", "keys/.gitignore"] {
        assert_eq!(
            fs::read(cluster.get_path(&format!("copy/{name}"))).unwrap(),
            fs::read(cluster.get_path(name)).unwrap()
        );
    }
    for name in ["backup.tar.gz", "copy/keys", "copy/keys/authority.pem"] {
        assert_eq!(cluster.get_path(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
}

#[test]
fn backup_and_restore_never_overwrite() {
    let cluster = ClusterDirectory::new();
    cluster.run("config backup backup.tar.gz");
    cluster.run_expecting_failure("config backup backup.tar.gz", "never overwritten");
    cluster.run_expecting_failure("config restore backup.tar.gz .", "never overwritten");
}

#[test]
fn truncated_backup_restores_nothing() {
    let cluster = ClusterDirectory::new();
    cluster.run("config backup backup.tar.gz");
    let archive = fs::read(cluster.get_path("backup.tar.gz")).unwrap();
    cluster.write_file("backup.tar.gz", &archive[..archive.len() - 200]);
    cluster.run_expecting_failure("config restore backup.tar.gz copy", "not a complete backup");
    assert_eq!(fs::read_dir(cluster.get_path("copy")).unwrap().count(), 0);
}

#[test]
fn guest_doctor_reports_client_errors() {
    let cluster = ClusterDirectory::new();
    let (server, _reservation) = reserve_closed_port();
    for (key_path, expected) in [
        ("absent.pem", "cannot read the key file".to_owned()),
        ("keys/tenant.pem", format!("cannot use the server {server}: ")),
    ] {
        cluster.write_file(
            "client.toml",
            format!("version = 1\nservers = ['{server}']\nidentity = '{key_path}'\nlink = 'tcp'\n"),
        );
        let mut command = cluster.create_command("doctor --client client.toml");
        run_expecting_failure(command.env_remove("OUTBOARD_CONFIG"), &format!("this guest: {expected}"));
    }
}

#[test]
fn missing_gateway_is_explained() {
    let cluster = ClusterDirectory::new();
    let (gpu_listener, (gateway, _reservation)) = (TcpListener::bind("127.0.0.1:0").unwrap(), reserve_closed_port());
    let ports = format!("gpu_port = {}\ncontrol_port = {}", gpu_listener.local_addr().unwrap().port(), gateway.port());
    cluster.write_file("cluster.toml", cluster.read_config().replace("gpu_port = 7470", &ports));
    for command in ["status", "doctor"] {
        cluster.run_expecting_failure(command, "though its GPU port answers");
    }
}

#[test]
fn duplicate_node_argument_is_ignored() {
    let (address, _reservation) = reserve_closed_port();
    let arguments = format!("reboot local local --at local={address}");
    let output = ClusterDirectory::new().run_expecting_failure(&arguments, "local: cannot connect");
    assert_eq!(output.matches("local: cannot connect").count(), 1, "{output}");
}
