//! A client that stays connected between requests from the test.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

/// A running `build/programs/hold`. It exits when its standard input is closed.
pub struct IdleClient {
    pub process: Child,
    stdout: BufReader<ChildStdout>,
}

impl IdleClient {
    /// Starts `command`, and waits until it has allocated 16 MiB of device memory.
    pub fn start(command: &mut Command) -> Self {
        command.arg("16").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut client = Self { stdout: BufReader::new(process.stdout.take().unwrap()), process };
        assert_eq!(client.read_line(), "ready");
        client
    }

    fn read_line(&mut self) -> String {
        self.stdout.by_ref().lines().next().expect("the client has exited").unwrap()
    }

    /// Makes the client launch a kernel and synchronize. Returns the name of the CUDA status.
    pub fn launch(&mut self) -> String {
        writeln!(self.process.stdin.as_ref().unwrap()).unwrap();
        self.read_line()
    }
}

impl Drop for IdleClient {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
