//! The processes that the lab runs, and their output.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        prctl::set_pdeathsig,
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use outboard_test_support::{find_live_process, get_child_pid, run_and_capture};

use crate::wait::wait_for;

/// From SIGTERM to SIGKILL. QEMU can hang if it gets SIGTERM while the firmware runs.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the standard output of `command` if it succeeds, and both of its output streams otherwise.
pub fn try_run(command: &mut Command) -> Result<String, String> {
    run_and_capture(command).map(|(stdout, _)| stdout).map_err(|(stdout, stderr)| stdout + &stderr)
}

/// A running process's output file, with a read position.
#[derive(Clone)]
pub struct Log {
    path: PathBuf,
    position: usize,
    writer: Pid,
}

impl Log {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read_all(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.path).unwrap_or_default()).into_owned()
    }

    pub fn is_writer_running(&self) -> bool {
        find_live_process(self.writer).is_some()
    }

    /// Waits for a complete line after the read position that contains `expected`, and moves the position past that
    /// line. Returns the part of the line after `expected`.
    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) -> String {
        let description = format!("{expected:?} in {}", self.path.display());
        wait_for(&description, || {
            let was_running = self.is_writer_running();
            let text = self.read_all();
            let unread = text.get(self.position..).unwrap_or_default();
            let found = unread.split_once(expected).and_then(|(_, after)| after.split_once('\n'));
            assert!(was_running || found.is_some(), "the process exited before writing {description}\n{unread}");
            let (rest_of_line, later_lines) = found.ok_or_else(|| unread.replace('\x1b', "^["))?;
            self.position = text.len() - later_lines.len();
            Ok(rest_of_line.trim().to_owned())
        })
    }

    /// Waits until `expected` is anywhere in the file, for output whose order is not fixed.
    #[track_caller]
    pub fn expect_anywhere(&self, expected: &str) {
        wait_for(&format!("{expected:?} in {}", self.path.display()), || {
            let text = self.read_all();
            if text.contains(expected) { Ok(()) } else { Err(text) }
        });
    }

    /// Moves the read position to the end of the last complete line.
    pub fn skip_to_end(&mut self) {
        self.position = self.read_all().rfind('\n').unwrap_or(0);
    }
}

/// A background process, which is stopped when this is dropped.
pub struct Daemon {
    child: Child,
    pub log: Log,
}

impl Daemon {
    pub fn spawn(command: &mut Command, log_path: &Path) -> Self {
        let file = File::create(log_path).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        // SAFETY: prctl is async-signal-safe. It stops the process if the test is killed.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let log = Log { path: log_path.to_owned(), position: 0, writer: get_child_pid(&child) };
        Self { child, log }
    }

    /// Returns the exit status if the process has exited.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let description = format!("the writer of {} to exit", self.log.path.display());
        wait_for(&description, || self.try_wait().ok_or_else(|| self.log.read_all()))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(self.log.writer, Signal::SIGTERM);
            let deadline = Instant::now() + STOP_TIMEOUT;
            while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
