//! A multi-call executable for every program except `initd`. `argv[0]` selects the program.
//!
//! Most of each program is the same libraries: TLS, D-Bus and the cluster file. Sharing them halves `dist/`, and a
//! node's daemons share the pages.

use std::{env, path::PathBuf, process::ExitCode};

fn main() -> ExitCode {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    match path.file_name().and_then(|name| name.to_str()) {
        Some("gpu-serverd") => gpu_serverd::main(),
        Some("image-build") => image_build::main(),
        Some("noded") => noded::main(),
        Some("vm-agent") => vm_agent::main(),
        _ => outboard_cli::main(),
    }
}
