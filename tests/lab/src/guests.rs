//! The VMs that the lab's nodes host, through the commands that an operator uses.

use std::{fs, io::Write, net::TcpListener, thread};

use outboard_test_support::get_artifact_path;
use serde_json::Value;

use crate::{
    config::{HOST_ADDRESS, SSH_KEY},
    lab::Lab,
    process::try_run,
    wait::wait_for,
};

/// The port from which `guests/user-data` downloads the CUDA program.
const PROGRAM_PORT: u16 = 7000;
/// The last line that `guests/user-data` prints.
pub const GUEST_DONE: &str = "guest: done";

/// Checks the Debian guest's console output from one boot. Returns the part that the CUDA program printed.
#[track_caller]
pub fn check_guest_output(console_text: &str) -> &str {
    for expected in [
        "outboard: the guest kit is installed",
        "the user's bootcmd ran too",
        SSH_KEY,
        "sum of 1 to 1048576: 549756338176",
        "guest: exit status 0",
    ] {
        assert!(console_text.contains(expected), "the guest did not print {expected:?}\n{console_text}");
    }
    let (_, after_start) = console_text.split_once("guest: running the program").unwrap();
    after_start.split_once("guest: exit status").unwrap().0.trim()
}

impl Lab {
    /// Sends the demo's CUDA program to each client that connects. Call it after [`Self::isolate_network`].
    pub fn serve_cuda_program(&self) {
        let listener = TcpListener::bind((HOST_ADDRESS, PROGRAM_PORT)).unwrap();
        let program = fs::read(get_artifact_path("build/programs/demo")).unwrap();
        thread::spawn(move || listener.incoming().flatten().for_each(|mut guest| drop(guest.write_all(&program))));
    }

    /// Uploads `build/lab/{image}` to the VM hosts.
    #[track_caller]
    pub fn push_image(&self, image: &str) -> String {
        self.retry_outboard(&format!("image push ../{image}"))
    }

    /// Waits until `outboard vm list` shows the VM `name` in `state`, with a detail that contains `detail`. Returns
    /// that row.
    #[track_caller]
    pub fn wait_for_vm(&self, name: &str, state: &str, detail: &str) -> Value {
        wait_for(&format!("VM {name} to be {state} {detail}"), || {
            let text = try_run(&mut self.outboard_command("vm list --json"))?;
            let is_match = |row: &Value| {
                row["name"] == name && row["state"] == state && row["detail"].as_str().unwrap().contains(detail)
            };
            serde_json::from_str::<Vec<Value>>(&text).unwrap().into_iter().find(is_match).ok_or(text)
        })
    }

    /// Waits until the console output of the VM `name` ends with `expected`.
    #[track_caller]
    pub fn wait_for_console_suffix(&self, name: &str, expected: &str) {
        wait_for(&format!("VM {name} to print {expected:?}"), || {
            let text = try_run(&mut self.outboard_command(&format!("vm console {name} --log")))?;
            if text.trim_end().ends_with(expected) { Ok(()) } else { Err(text) }
        });
    }

    /// Waits until the Debian guest has run its CUDA program, and returns its console output. It keeps one connection
    /// open, because polling would take CPU time from the emulated host, and reconnects if that one fails.
    #[track_caller]
    pub fn wait_for_debian_guest(&self) -> String {
        let attach_console = || self.spawn("trainer.console", &mut self.outboard_command("vm console trainer"));
        let mut console = attach_console();
        wait_for("the guest to boot and run the program", || {
            let has_exited = console.try_wait().is_some();
            let text = console.log.read_all();
            if text.contains(GUEST_DONE) {
                return Ok(text);
            }
            if has_exited {
                console = attach_console();
            }
            Err(text)
        })
    }
}
