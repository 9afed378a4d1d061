//! `outboard run`: runs a program with the CUDA client, optionally under a new lease.

mod private_server;
mod supervisor;
mod trace_file;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths::find_client_library_directory;
use outboard_config::KeyDirectory;
use outboard_lease::{AcquireOptions, Holder, LEASE_VARIABLE};

use self::private_server::PrivateServer;
use self::supervisor::{propagate_exit_status, supervise_program};
use self::trace_file::TraceFile;
use crate::cluster;
use crate::gpu::connection::{ConfigSource, GpuCluster};
use crate::gpu::keepalive::KeepaliveProcess;
use crate::gpu::request::RequestArgs;

#[derive(clap::Args)]
#[command(after_help = "With no cluster file and no client file, a private server is started on this machine.")]
pub struct Args {
    #[command(flatten)]
    connection: cluster::Args,
    /// Require this link instead of selecting the fastest one.
    #[arg(long, value_parser = ["shm", "ivshmem", "rdma", "tcp"])]
    link: Option<String>,
    /// Print each CUDA call's count, class and waiting time when the program exits.
    #[arg(long)]
    stats: bool,
    /// Write a timeline of the program's calls, waits, kernels and copies, which ui.perfetto.dev opens.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Use the devices of this holder, from `outboard gpu lease` [default: $OUTBOARD_LEASE]
    #[arg(long, value_name = "HOLDER", conflicts_with = "request")]
    lease: Option<String>,
    #[command(flatten)]
    request: RequestArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.request.check_wait_syntax()?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env("LD_LIBRARY_PATH", build_library_path()?);
    command.envs(args.link.as_ref().map(|link| ("OUTBOARD_LINK", link)));
    command.envs(args.stats.then_some(("OUTBOARD_STATS", "1")));
    let describe_failure = || format!("cannot run {:?}", args.command[0]);

    // Inside another `outboard run`, the inherited lease is valid only with the inherited servers and identity.
    let inherits_devices = args.request.is_empty() && args.lease.is_none();
    let cluster = match inherits_devices.then(|| GpuCluster::from_environment(&args.connection)).transpose()?.flatten()
    {
        Some(cluster) => Some(cluster),
        None => GpuCluster::discover(&args.connection, &[KeyDirectory::tenant_path])?,
    };
    let (mut cluster, private_server) = match cluster {
        Some(cluster) => (cluster, None),
        None => PrivateServer::start().map(|(server, cluster)| (cluster, Some(server)))?,
    };
    let mut holder = args.lease.or_else(|| env::var(LEASE_VARIABLE).ok().filter(|name| !name.is_empty()));
    if let ConfigSource::Client(file) = &cluster.source {
        holder = holder.or(file.lease.clone());
        let is_link_set = args.link.is_some() || env::var_os("OUTBOARD_LINK").is_some();
        command.envs(file.link.filter(|_| !is_link_set).map(|link| ("OUTBOARD_LINK", link.to_string())));
    }
    if let ConfigSource::Cluster(file) = &cluster.source {
        command
            .env(outboard_identity::REVOKED_KEYS_VARIABLE, Vec::from_iter(file.config.revoked_server_keys()).join(","));
    }
    let mut keepalive = None;
    if !args.request.is_empty() {
        let leases = args.request.acquire_leases(&cluster, Holder::random(), AcquireOptions::DEFAULT_TTL, false)?;
        cluster.servers = cluster.servers.filter_by_leases(&leases);
        keepalive = Some(KeepaliveProcess::start(&cluster, &leases[0].lease)?);
        holder = Some(leases[0].lease.holder.clone());
    } else if let Some(name) = &holder {
        // Without its leases the program would get no GPU, and might silently fall back to the CPU.
        cluster.servers.find_leases(&Holder::from_name(name)?)?;
    }
    command
        .env("OUTBOARD_SERVER", cluster.servers.addresses.join(","))
        .env("OUTBOARD_IDENTITY", &cluster.identity_path);
    command.envs(holder.map(|name| (LEASE_VARIABLE, name)));
    let trace = args.trace.as_deref().map(TraceFile::create).transpose()?;
    command.envs(trace.as_ref().map(|trace| ("OUTBOARD_TRACE", &trace.path)));
    if keepalive.is_none() && private_server.is_none() && trace.is_none() {
        return Err(command.exec()).with_context(describe_failure);
    }
    let status = supervise_program(&mut command, keepalive).with_context(describe_failure);
    drop(private_server);
    trace.map(TraceFile::finish).transpose()?;
    Ok(propagate_exit_status(status?))
}

/// Returns `LD_LIBRARY_PATH` with the client's directory prepended.
fn build_library_path() -> Result<OsString> {
    let directory = find_client_library_directory()?;
    ensure!(directory.join("libcuda.so.1").exists(), "the client is not in {}; run `make dist`", directory.display());
    let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    Ok(env::join_paths([directory].into_iter().chain(inherited.iter().flat_map(env::split_paths)))?)
}
