//! `outboard vm console`

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::Result;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use outboard_dbus::vm::{Bytes, VmProxy};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::client::{connect_agent, from_agent_error};
use crate::cluster;

/// Ctrl-], as in telnet and virsh.
const DETACH_KEY: u8 = 0x1d;

#[derive(clap::Args)]
pub struct Args {
    /// The VM whose serial port to attach to
    vm: String,
    /// Print its latest output, and exit
    #[arg(long)]
    log: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

/// Keeps the terminal in raw mode until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let original = tcgetattr(stdin())?;
        let mut raw = original.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
        eprintln!();
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let agent = connect_agent(&cluster, &cluster.file.require_vm(&args.vm)?.host).await?;
    // The position is past any end, so the call returns the whole history immediately.
    let mut position = print_output(&agent, &args.vm, u64::MAX).await?;
    if args.log {
        return Ok(ExitCode::SUCCESS);
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let raw = stdin().is_terminal().then(RawMode::enter).transpose()?;
    if raw.is_some() {
        eprint!("\r\nAttached to {}. Press Ctrl-] to detach.\r\n", args.vm);
    }
    let follow = async {
        loop {
            position = print_output(&agent, &args.vm, position).await?;
        }
    };
    tokio::select! {
        result = follow => result,
        result = forward_input(&agent, &args.vm) => result.map(|()| ExitCode::SUCCESS),
        _ = terminate.recv() => Ok(ExitCode::from(143)),
    }
}

async fn print_output(agent: &VmProxy<'_>, vm: &str, from: u64) -> Result<u64> {
    let (end, bytes) = agent.read_console(vm.to_owned(), from).await.map_err(from_agent_error)?;
    stdout().write_all(&bytes.0)?;
    stdout().flush()?;
    Ok(end)
}

/// Forwards standard input until [`DETACH_KEY`]. At the end of the input it never returns, so that the output is still
/// followed.
async fn forward_input(agent: &VmProxy<'_>, vm: &str) -> Result<()> {
    let mut buffer = [0; 1024];
    while let length @ 1.. = tokio::io::stdin().read(&mut buffer).await? {
        let input = buffer[..length].split(|&byte| byte == DETACH_KEY).next().unwrap_or_default();
        if !input.is_empty() {
            agent.write_console(vm.to_owned(), Bytes(input.to_vec())).await.map_err(from_agent_error)?;
        }
        if input.len() < length {
            return Ok(());
        }
    }
    std::future::pending().await
}
