//! The cluster part of `make demo`.

use std::{fs, panic, process::ExitCode};

use outboard_test_support::get_repository_path;

const LAB_NAME: &str = "demo";

/// Prints the first line of the panic message, and writes all of it to a log file.
fn report_failure(info: &panic::PanicHookInfo) {
    let directory = get_repository_path("build/lab").join(LAB_NAME);
    let log_path = directory.join("failure.log");
    let _ = fs::create_dir_all(&directory).and_then(|()| fs::write(&log_path, format!("{info}\n")));
    let summary = info.payload_as_str().and_then(|message| message.lines().next()).unwrap_or("unknown error");
    eprintln!("\nThe demo failed: {summary}\nSee {}, and the nodes' logs in the same directory.", log_path.display());
}

fn main() -> ExitCode {
    panic::set_hook(Box::new(report_failure));
    panic::catch_unwind(|| outboard_lab::demo::run(LAB_NAME)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
