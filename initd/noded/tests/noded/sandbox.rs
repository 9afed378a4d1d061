//! The operator's side of a test: a cluster directory and a bridge, in private namespaces.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use outboard_config::{KeyDirectory, NewCluster, create_cluster};
use outboard_test_support::{get_artifact_path, isolated_command, run_in_namespaces, run_shell, wait_until};
use serde_json::Value;
use tempfile::TempDir;

/// The bus name, object path and interface, as `busctl` arguments.
pub const NODE1: &str = "org.outboard.Node1 /org/outboard/Node1 org.outboard.Node1";

/// Runs `test` in new namespaces.
pub fn run_in_sandbox(test: impl FnOnce(&Sandbox)) {
    run_in_namespaces(|| test(&Sandbox::new()));
}

/// Returns a cluster file in which node `nN` has the address 10.0.0.1N.
pub fn build_cluster_text(node_count: u8) -> String {
    let build_node = |number| {
        format!(
            "[[node]]\nname = 'n{number}'\nrole = 'gpu-server'\n\
             link = [{{ name = 'lan', mac = '02:00:00:00:00:0{number}', addresses = ['10.0.0.1{number}/24'] }}]\n"
        )
    };
    format!("[cluster]\nname = 'lab'\n{}", (1..=node_count).map(build_node).collect::<String>())
}

/// Returns standard output followed by standard error.
pub fn combine_output(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}

pub struct Sandbox {
    pub dir: TempDir,
    pub cluster_file: PathBuf,
}

impl Sandbox {
    fn new() -> Self {
        run_shell("mount -t tmpfs none /run; ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        run_shell("ip link add name br0 address 02:00:00:00:00:ff up type bridge mcast_snooping 0");
        // Where the kernel filters bridged packets, that is much of the cost of a hundred nodes.
        run_shell("for f in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $f ] || echo 0 >$f; done");
        run_shell("ip address add 10.0.0.1/24 dev br0");
        // This is a tmpfs, because every node's fsync would otherwise wait for the writes of all.
        let dir = TempDir::new_in("/run").unwrap();
        Self { cluster_file: create_cluster(dir.path(), &NewCluster::default()).unwrap(), dir }
    }

    pub fn keys(&self) -> KeyDirectory {
        KeyDirectory::in_cluster_dir(self.dir.path())
    }

    /// Writes a file in the cluster directory.
    pub fn write_file(&self, name: &str, contents: &str) {
        fs::write(self.dir.path().join(name), contents).unwrap();
    }

    pub fn write_config(&self, text: &str) {
        fs::write(&self.cluster_file, text).unwrap();
    }

    pub fn read_config(&self) -> String {
        fs::read_to_string(&self.cluster_file).unwrap()
    }

    /// Returns the command `outboard ARGUMENTS`. Spaces separate the arguments.
    pub fn create_command(&self, arguments: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(arguments.split(' ')).env("OUTBOARD_CONFIG", &self.cluster_file).current_dir(&self.dir);
        command
    }

    /// Returns the combined output of `outboard ARGUMENTS`, as `Err` if it fails.
    pub fn try_run(&self, arguments: &str) -> Result<String, String> {
        let output = self.create_command(arguments).output().unwrap();
        if output.status.success() { Ok(combine_output(&output)) } else { Err(combine_output(&output)) }
    }

    /// Asserts that `outboard ARGUMENTS` succeeds, and returns its output.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        match self.try_run(arguments) {
            Ok(output) => output,
            Err(output) => panic!("`outboard {arguments}` failed:\n{output}"),
        }
    }

    /// Asserts that `outboard ARGUMENTS` fails and prints `expected`, and returns its output.
    #[track_caller]
    pub fn run_expecting_failure(&self, arguments: &str, expected: &str) -> String {
        let output = self.try_run(arguments).expect_err(arguments);
        assert_contains(&output, expected);
        output
    }

    pub fn get_status(&self, node: &str) -> Value {
        let output = self.create_command(&format!("status {node} --json")).output().unwrap();
        let statuses = serde_json::from_slice::<Value>(&output.stdout);
        statuses.unwrap_or_else(|_| panic!("{}", combine_output(&output)))[0].take()
    }

    pub fn wait_for_status(&self, node: &str, key: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("{node}'s {key} is {value}"), || self.get_status(node)[key] == value);
    }

    /// Waits until `outboard ARGUMENTS` prints `expected`, whether it succeeds or not.
    pub fn wait_for_output(&self, arguments: &str, expected: &str) {
        let get_output = || self.try_run(arguments).unwrap_or_else(|output| output);
        wait_until(&format!("`outboard {arguments}` prints {expected:?}"), || get_output().contains(expected));
    }
}
