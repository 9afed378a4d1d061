//! Watching a node's signals with `gdbus monitor`.

use std::fs;
use std::process::Child;

use outboard_test_support::wait_until;
use tempfile::NamedTempFile;

use crate::sandbox::{NODE1, Sandbox};

pub struct Monitor {
    process: Child,
    output: NamedTempFile,
}

impl Monitor {
    /// Connects with `keys/ROLE.pem`, and returns once it receives `n1`'s signals.
    pub fn start(sandbox: &Sandbox, role: &str) -> Self {
        let output = NamedTempFile::new_in(&sandbox.dir).unwrap();
        let arguments = format!("bus n1 --identity keys/{role}.pem -- gdbus monitor --system -d org.outboard.Node1");
        let process = sandbox.create_command(&arguments).stdout(output.reopen().unwrap()).spawn().unwrap();
        let monitor = Self { process, output };
        // gdbus prints the owner before it subscribes, so only a signal shows that it is subscribed.
        monitor.wait_for_output("is owned by");
        wait_until("the monitor is subscribed", || {
            sandbox.run(&format!("bus n1 -- busctl call {NODE1} RestartService s gpu-serverd"));
            monitor.has_printed("PropertiesChanged ('org.outboard.Node1', {'Services'")
        });
        monitor
    }

    fn has_printed(&self, expected: &str) -> bool {
        fs::read_to_string(&self.output).unwrap().contains(expected)
    }

    pub fn wait_for_output(&self, expected: &str) {
        wait_until(expected, || self.has_printed(expected));
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
