//! Running programs independently of the developer's own Outboard configuration.

use std::{
    env,
    ffi::OsStr,
    process::{Command, Stdio},
};

/// Debian policy reserves this path, so that it never exists.
const MISSING_DIRECTORY: &str = "/nonexistent";

/// Standard output and standard error.
pub type CapturedOutput = (String, String);

/// Creates a command for `program`, and applies [`isolate_environment`].
pub fn isolated_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    isolate_environment(&mut command);
    command
}

/// Makes `command` ignore inherited `OUTBOARD_*` variables, `CUDA_VISIBLE_DEVICES`, `~/.config/outboard` and
/// `/etc/outboard`. Call this before setting variables on `command`, and again after [`Command::env_clear`].
pub fn isolate_environment(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"OUTBOARD_")) {
        command.env_remove(name);
    }
    command
        .env_remove("CUDA_VISIBLE_DEVICES")
        .env("OUTBOARD_SYSTEM_CONFIG_DIR", MISSING_DIRECTORY)
        .env("XDG_CONFIG_HOME", MISSING_DIRECTORY)
}

/// Runs `command` with no input. Returns its output as `Ok` if the exit status is 0, and as `Err` otherwise.
#[track_caller]
pub fn run_and_capture(command: &mut Command) -> Result<CapturedOutput, CapturedOutput> {
    let output = match command.stdin(Stdio::null()).output() {
        Ok(output) => output,
        Err(error) => panic!("cannot run {command:?}: {error}"),
    };
    let captured = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).into();
    if output.status.success() { Ok(captured) } else { Err(captured) }
}

/// Asserts that `command` succeeds, and returns its standard output.
#[track_caller]
pub fn run_expecting_success(command: &mut Command) -> String {
    match run_and_capture(command) {
        Ok((stdout, _)) => stdout,
        Err((stdout, stderr)) => panic!("{command:?} failed:\n{stdout}{stderr}"),
    }
}

/// Asserts that `command` fails and prints `expected_message` on either stream. Returns both streams, concatenated.
#[track_caller]
pub fn run_expecting_failure(command: &mut Command, expected_message: &str) -> String {
    let output = match run_and_capture(command) {
        Ok((stdout, stderr)) => panic!("{command:?} succeeded, expected {expected_message:?}:\n{stdout}{stderr}"),
        Err((stdout, stderr)) => stdout + &stderr,
    };
    assert!(output.contains(expected_message), "{command:?} did not print {expected_message:?}:\n{output}");
    output
}

/// Runs `script` with `sh -e`, asserts that it succeeds, and returns its standard output.
#[track_caller]
pub fn run_shell(script: &str) -> String {
    run_expecting_success(isolated_command("sh").args(["-ec", script]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs itself in a child process, because a multithreaded test process cannot safely change its environment.
    #[test]
    fn inherited_variables_are_removed() {
        if env::var_os("OUTBOARD_INHERITED").is_some() {
            assert_eq!(run_shell("env | grep ^OUTBOARD_"), "OUTBOARD_SYSTEM_CONFIG_DIR=/nonexistent\n");
        } else {
            let mut child = Command::new(env::current_exe().unwrap());
            child.arg("--exact").args(std::thread::current().name()).env("OUTBOARD_INHERITED", "1");
            assert!(run_expecting_success(&mut child).contains("1 passed"));
        }
    }
}
