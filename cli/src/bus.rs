//! `outboard bus`

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use outboard_dbus::Remote;
use outboard_dbus::zbus::Address;
use outboard_dbus::zbus::address::transport::{Transport, Unix, UnixSocket};
use tokio::net::UnixListener;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use crate::{cluster, files};

const ADDRESS_VARIABLE: &str = "DBUS_SYSTEM_BUS_ADDRESS";

#[derive(clap::Args)]
pub struct Args {
    /// The node whose bus to connect to
    node: String,
    /// The path of the socket [default: a temporary directory]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    cluster: cluster::Args,
    /// A program to run with the node's bus as its system bus. With none, the socket is served until interrupted
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let remote = args.cluster.open()?.create_remote_by_name(&args.node)?;
    // D-Bus tools would report a rejected identity only as a closed socket.
    drop(remote.connect().await?);

    let temp_directory = files::create_private_temp_dir()?;
    let path = std::path::absolute(args.socket.unwrap_or_else(|| temp_directory.path().join("bus")))?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let listener = UnixListener::bind(&path).with_context(|| format!("cannot create the socket {}", path.display()))?;
    let result = tokio::select! {
        Err(error) = accept_clients(listener, &remote) => Err(error),
        result = run_command_or_wait(&path, &args.command) => result,
        _ = interrupt.recv() => Ok(ExitCode::from(130)),
        _ = terminate.recv() => Ok(ExitCode::from(143)),
    };
    fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    result
}

async fn accept_clients(listener: UnixListener, remote: &Remote) -> Result<Infallible> {
    loop {
        let (stream, _) = listener.accept().await?;
        // A client acts with this user's identity, so other users are rejected whatever the socket's mode.
        if stream.peer_cred()?.uid() != nix::unistd::geteuid().as_raw() {
            continue;
        }
        let remote = remote.clone();
        tokio::spawn(async move {
            if let Err(error) = remote.forward(stream).await {
                eprintln!("outboard: {:#}", anyhow::Error::from(error));
            }
        });
    }
}

async fn run_command_or_wait(path: &Path, command: &[OsString]) -> Result<ExitCode> {
    let address = Address::new(Transport::Unix(Unix::new(UnixSocket::File(path.to_owned())))).to_string();
    let Some((program, arguments)) = command.split_first() else {
        println!("{ADDRESS_VARIABLE}={address}");
        return std::future::pending().await;
    };
    let status = Command::new(program).args(arguments).env(ADDRESS_VARIABLE, address).kill_on_drop(true).status().await;
    status.map(crate::runtime::exit_code_from_status).with_context(|| format!("cannot run {}", program.display()))
}
