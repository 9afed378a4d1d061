//! A test program that answers each input line with one output line.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// Dropping it closes the program's input, and waits for the program to exit.
pub struct InteractiveProgram {
    pub process: Child,
    output: BufReader<ChildStdout>,
}

impl InteractiveProgram {
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    /// Returns the next line without its newline, or an empty string at the end of the output.
    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn send_request(&mut self, request: &str) -> String {
        writeln!(self.process.stdin.as_ref().unwrap(), "{request}").unwrap();
        self.read_line()
    }

    /// Makes the `hold` program launch a kernel and synchronize. Returns whether that succeeded.
    pub fn can_launch(&mut self) -> bool {
        self.send_request("") == "cudaSuccess"
    }
}

impl Drop for InteractiveProgram {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
