//! The launcher of `make demo-cuda`: it runs a CUDA program against a private `gpu-serverd`, as `outboard run` does.
//!
//! It links only `gpu-serverd`, so the demo need not compile the CLI, the node daemons or `image-build`.

use std::{
    env,
    ffi::OsStr,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use outboard_config::{ClusterFile, NewCluster, create_cluster};

/// Under this name the executable runs as the server, or as one of its workers.
const SERVER_NAME: &str = "gpu-serverd";

fn main() -> ExitCode {
    let result = match &env::args_os().collect::<Vec<_>>()[..] {
        [name, ..] if name == SERVER_NAME => return gpu_serverd::main(),
        [_, driver_directory, client_directory, program] => run_program(driver_directory, client_directory, program),
        _ => Err(anyhow::anyhow!("usage: demo-cuda DRIVER_DIRECTORY CLIENT_DIRECTORY PROGRAM")),
    };
    result
        .inspect_err(|error| eprintln!("The demo failed: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Both processes get an empty environment, so that no setting of this machine's own cluster applies to them.
fn run_program(driver_directory: &OsStr, client_directory: &OsStr, program: &OsStr) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let cluster = NewCluster { gpu_port: 0, ..NewCluster::default() };
    let file = ClusterFile::load(&create_cluster(&directory.path().join("cluster"), &cluster)?)?;

    // With --private, the server prints its address, and exits when its standard input is closed.
    let mut server = Command::new(env::current_exe()?)
        .arg0(SERVER_NAME)
        .args(["--private".as_ref(), "--config".as_ref(), file.path.as_os_str()])
        .env_clear()
        .envs([("LD_LIBRARY_PATH", driver_directory), ("OUTBOARD_LOG", "warn".as_ref())])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start gpu-serverd")?;
    let address = server.stdout.take().and_then(|output| BufReader::new(output).lines().next());

    let status = Command::new(program)
        .env_clear()
        .env("LD_LIBRARY_PATH", client_directory)
        .env("OUTBOARD_SERVER", address.context("gpu-serverd exited before it printed its address")??)
        .env("OUTBOARD_IDENTITY", file.keys().tenant_path())
        .status()
        .with_context(|| format!("cannot run {}", program.display()))?;
    server.wait()?;
    ensure!(status.success(), "{} failed ({status})", program.display());
    Ok(())
}
