//! The child process that renews the leases of `outboard run`.
//!
//! As a separate process it keeps renewing while its parent is suspended, and releases the leases immediately if its
//! parent is killed.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigHandler::SigIgn;
use nix::sys::signal::{Signal, signal};
use outboard_identity::Identity;
use outboard_lease::{Holder, Lease, LeaseClient, Servers};
use outboard_protocol::lease::{LeaseStatus, Request};

use super::connection::GpuCluster;

const RENEWALS_PER_TTL: u32 = 10;
/// systemd and Slurm send these to every process of a job. The program may handle them and go on using its GPU, for
/// example to write a checkpoint, so the keepalive process ignores them.
pub const JOB_SIGNALS: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

#[derive(clap::Args)]
pub struct KeepaliveArgs {
    holder: String,
    ttl_seconds: u32,
    identity: PathBuf,
    servers: Vec<String>,
}

/// Dropping this releases the leases, and waits for the process to exit.
pub struct KeepaliveProcess {
    command: Command,
    child: Child,
}

impl KeepaliveProcess {
    /// Renews `lease` and the other leases of its holder on the servers of `cluster`.
    pub fn start(cluster: &GpuCluster, lease: &Lease) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("outboard").args(["gpu", "hold", "--", &lease.holder, &lease.ttl_seconds.to_string()]);
        command.arg(&cluster.identity_path).args(&cluster.servers.addresses);
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        // SAFETY: `signal` is async-signal-safe, and installs no handler.
        unsafe {
            command.pre_exec(|| Ok(JOB_SIGNALS.iter().try_for_each(|&number| signal(number, SigIgn).map(drop))?));
        }
        let child = command.spawn().context("cannot start the process that renews the lease")?;
        Ok(Self { command, child })
    }

    /// Starts a new process if a signal killed the current one, as the OOM killer's does.
    pub fn restart_if_killed(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_some_and(|status| status.signal().is_some())) {
            match self.command.spawn() {
                Ok(child) => self.child = child,
                Err(error) => eprintln!("outboard: cannot restart the process that renews the lease: {error}"),
            }
        }
    }
}

impl Drop for KeepaliveProcess {
    fn drop(&mut self) {
        // `wait` first closes the child's standard input.
        let _ = self.child.wait();
        self.restart_if_killed();
        let _ = self.child.wait();
    }
}

pub fn run_keepalive(args: KeepaliveArgs) -> Result<ExitCode> {
    let servers = Servers { addresses: args.servers, tls: Identity::load(&args.identity)?.client_config()? };
    let holder = Holder::from_name(&args.holder)?;
    let interval = Duration::from_secs(args.ttl_seconds.into()) / RENEWALS_PER_TTL;
    let is_releasing = Arc::new(AtomicBool::new(false));
    // Each server has its own thread, so that a slow one does not delay the renewals on the others.
    for address in servers.addresses.clone() {
        let (tls, is_releasing) = (servers.tls.clone(), is_releasing.clone());
        let request = Request::Renew { holder: holder.clone(), migration_blocked: false };
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(interval);
                let client = LeaseClient::open(&address, &tls);
                let renewed = client.and_then(|mut client| client.send_request::<Vec<LeaseStatus>>(&request));
                if renewed.is_ok_and(|leases| leases.is_empty()) && !is_releasing.load(Relaxed) {
                    return eprintln!("outboard: the lease on {address} has expired or was released");
                }
            }
        });
    }
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    is_releasing.store(true, Relaxed);
    servers.release(&holder).context("cannot release the lease, which will expire instead")?;
    Ok(ExitCode::SUCCESS)
}
