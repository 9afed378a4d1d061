//! A cluster's directory, and the commands that an operator runs in it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use outboard_test_support::{get_artifact_path, get_repository_path, isolated_command, run_expecting_success};
use serde_json::Value;

use crate::{
    disk::Disk,
    network,
    process::{Daemon, try_run},
    wait::wait_for,
};

#[derive(Clone)]
pub struct Lab {
    pub directory: PathBuf,
    /// The `bin` directory of the build under test.
    pub program_directory: PathBuf,
}

impl Lab {
    /// Creates `build/lab/{name}` with new keys, and a cluster file that is the concatenation of `config_fragments`.
    pub fn new(name: &str, config_fragments: &[&str]) -> Self {
        Self::with_programs(&get_artifact_path("dist/bin"), name, config_fragments)
    }

    /// Like [`Self::new`], with the programs of another build.
    pub fn with_programs(program_directory: &Path, name: &str, config_fragments: &[&str]) -> Self {
        let busybox = get_repository_path("build/lab/busybox");
        assert!(busybox.exists(), "{} is missing; run `make lab-inputs`", busybox.display());
        let lab = Self { directory: busybox.with_file_name(name), program_directory: program_directory.to_owned() };
        let _ = fs::remove_dir_all(&lab.directory);
        run_expecting_success(isolated_command(program_directory.join("outboard")).arg("init").arg(&lab.directory));
        lab.write_config(&config_fragments.concat());
        lab
    }

    pub fn config_path(&self) -> PathBuf {
        self.directory.join("cluster.toml")
    }

    pub fn read_config(&self) -> String {
        fs::read_to_string(self.config_path()).unwrap()
    }

    pub fn write_config(&self, text: &str) {
        fs::write(self.config_path(), text).unwrap();
    }

    /// Returns a command that runs one of Outboard's programs on this cluster. `arguments` is split at whitespace.
    pub fn create_command(&self, program: &str, arguments: &str) -> Command {
        let mut command = isolated_command(self.program_directory.join(program));
        command.current_dir(&self.directory).args(arguments.split_whitespace());
        command.env("OUTBOARD_CONFIG", self.config_path());
        command.env("OUTBOARD_CACHE", get_repository_path("build/lab/cache"));
        command
    }

    pub fn outboard_command(&self, arguments: &str) -> Command {
        self.create_command("outboard", arguments)
    }

    pub fn image_build_command(&self, arguments: &str) -> Command {
        self.create_command("image-build", arguments)
    }

    /// Asserts that `outboard {arguments}` succeeds, and returns its standard output.
    #[track_caller]
    pub fn run_outboard(&self, arguments: &str) -> String {
        run_expecting_success(&mut self.outboard_command(arguments))
    }

    /// Repeats `outboard {arguments}` until it succeeds, for commands that are safe to repeat. A node that is emulated
    /// on a loaded machine can miss the command's own timeout.
    #[track_caller]
    pub fn retry_outboard(&self, arguments: &str) -> String {
        wait_for(&format!("`outboard {arguments}` to succeed"), || try_run(&mut self.outboard_command(arguments)))
    }

    #[track_caller]
    pub fn run_image_build(&self, arguments: &str) {
        run_expecting_success(&mut self.image_build_command(arguments));
    }

    /// Writes `text` to the cluster file and applies it.
    #[track_caller]
    pub fn apply_config(&self, text: &str) -> String {
        self.write_config(text);
        self.run_outboard("config apply --yes")
    }

    /// Builds the disk image of `n1`.
    pub fn build_disk(&self, output_directory: &str, sector_size: u64) -> Disk {
        self.run_image_build(&format!("disk --node n1 --out {output_directory} --sector-size {sector_size}"));
        Disk { path: self.directory.join(output_directory).join("n1.img"), sector_size }
    }

    /// Starts `command` in the background, with its output in `{name}.log`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Daemon {
        Daemon::spawn(command, &self.directory.join(format!("{name}.log")))
    }

    /// Moves this thread to a private network. Build everything that needs a download first.
    pub fn isolate_network(&self) {
        network::enter_network_namespace();
    }

    /// Waits until the first node responds, and returns its status.
    #[track_caller]
    pub fn wait_for_status(&self) -> Value {
        serde_json::from_str::<Value>(&self.retry_outboard("status --json")).unwrap()[0].take()
    }

    /// Waits until the first node reports no problem and every service is ready, and returns its status.
    #[track_caller]
    pub fn wait_until_healthy(&self) -> Value {
        wait_for("the node to be healthy", || {
            let status = self.wait_for_status();
            let is_ready = |service: &Value| service["state"] == "ready";
            let all_ready = status["services"].as_array().is_some_and(|services| services.iter().all(is_ready));
            if status["health"] == "ok" && all_ready { Ok(status) } else { Err(status.to_string()) }
        })
    }

    /// Waits until one of the first node's problems contains `expected`.
    #[track_caller]
    pub fn wait_for_problem(&self, expected: &str) {
        wait_for(&format!("a problem that contains {expected:?}"), || {
            let problems = self.wait_for_status()["problems"].to_string();
            if problems.contains(expected) { Ok(()) } else { Err(problems) }
        });
    }

    /// Waits until the output of `outboard {arguments}` contains `expected`, and returns that output.
    #[track_caller]
    pub fn wait_for_output(&self, arguments: &str, expected: &str) -> String {
        wait_for(&format!("`outboard {arguments}` to print {expected:?}"), || {
            let output = try_run(&mut self.outboard_command(arguments))?;
            if output.contains(expected) { Ok(output) } else { Err(output) }
        })
    }

    /// Returns the main process of `service` on the first node, or the node's status if the service is not running.
    pub fn get_service_pid(&self, service: &str) -> Result<u64, String> {
        let status = self.wait_for_status();
        let entry = status["services"].as_array().unwrap().iter().find(|entry| entry["name"] == service);
        entry.and_then(|entry| entry["pid"].as_u64()).filter(|&pid| pid > 0).ok_or_else(|| status.to_string())
    }

    /// Returns the running slot and the inactive slot of the first node.
    pub fn get_slots(&self) -> [Value; 2] {
        let nodes: Value = serde_json::from_str(&self.retry_outboard("upgrade --list --json")).unwrap();
        let slots = nodes[0]["slots"].as_array().unwrap();
        [true, false].map(|is_running| slots.iter().find(|slot| slot["running"] == is_running).unwrap().clone())
    }

    /// Runs the demo's CUDA program outside the node, on the node's GPU.
    #[track_caller]
    pub fn run_cuda_program(&self) {
        run_expecting_success(self.outboard_command("run --").arg(get_artifact_path("build/programs/demo")));
    }
}
