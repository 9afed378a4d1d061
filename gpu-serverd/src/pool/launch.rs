//! Spawns a worker process, and waits until it is ready for a client.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use gpu_worker::driver::NvmlDevice;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use outboard_calls::VISIBLE_DEVICES;
use outboard_protocol::daemon::JIT_CACHE_FD;
use outboard_protocol::handshake::{Library, OpenRequest};
use outboard_protocol::{MessageHeader, Response, decode};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use crate::accounts::Process;
use crate::gpus::bind_to_nearest_cpus;
use crate::refusal::refuse_unavailable;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The size of each tenant's JIT cache. The cache is in memory, so this is less than the driver's default.
const DEFAULT_JIT_CACHE_BYTES: u64 = 256 << 20;
const JIT_CACHE_VARIABLE: &str = "CUDA_CACHE_MAXSIZE";
/// A worker inherits the daemon's variables with these name prefixes.
const INHERITED_PREFIXES: [&str; 4] = ["CUDA_", "NVIDIA_", "LD_LIBRARY_PATH", "OUTBOARD_"];

#[derive(Clone, Copy)]
pub struct WorkerPolicy {
    /// Other machines can connect, so a worker must refuse to run if its sandbox cannot hide the node's key.
    pub is_public: bool,
    /// Start a new spare worker after a client takes one.
    pub replace_spare: bool,
    /// Each tenant gets a file system for its JIT cache and its `/dev/shm`.
    pub has_tenant_storage: bool,
}

/// The parameters that cannot change after a worker starts.
#[derive(Default)]
pub struct WorkerSpec {
    pub request: OpenRequest,
    /// The UUIDs of the devices that the worker may open. Empty selects all devices of the daemon.
    pub devices: Vec<String>,
    /// Create the first device's primary context in advance.
    pub is_warm: bool,
}

/// A worker without a tenant. The process exits when this is dropped.
pub struct IdleWorker {
    pub process: Process,
    pub control: UnixStream,
    /// Completes when the process has been reaped.
    pub exit_task: JoinHandle<()>,
    /// The sandbox allows only the RDMA adapters that existed when the worker started.
    adapter_inodes: BTreeSet<u64>,
}

impl IdleWorker {
    pub async fn start(spec: WorkerSpec, policy: WorkerPolicy) -> Response<Self> {
        let result = timeout(START_TIMEOUT, Self::spawn_and_wait(spec, policy)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("the driver did not initialize within {START_TIMEOUT:?}")));
        result.map_err(|error| {
            refuse_unavailable(format!("the server could not start a worker ({error:#}); read gpu-serverd's log"))
        })?
    }

    /// The inner result is the worker's own report.
    async fn spawn_and_wait(spec: WorkerSpec, policy: WorkerPolicy) -> anyhow::Result<Response<Self>> {
        // Spawning blocks until the child has called `exec`, which takes long on a busy machine.
        let spawn_worker = move || {
            let minor_numbers: anyhow::Result<Vec<_>> =
                spec.devices.iter().map(|uuid| get_minor_number(uuid)).collect();
            anyhow::Ok(Self::spawn_process(build_command(&spec, &minor_numbers?, policy))?)
        };
        let mut worker = spawn_blocking(spawn_worker).await??;
        let mut report = vec![0; 4096];
        let report_len = worker.control.read(&mut report).await?;
        let body =
            report[..report_len].get(size_of::<MessageHeader>()..).context("the worker exited during startup")?;
        Ok(decode::<Response<()>>(body)?.map(|()| worker))
    }

    fn spawn_process(mut command: Command) -> io::Result<Self> {
        let (daemon_end, worker_end) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let adapter_inodes = list_adapter_inodes();
        let mut child = command.stdin(worker_end).spawn()?;
        let pid = child.id().unwrap_or_default();
        let process = Process::from_pid(pid);
        let exit_task = tokio::spawn(async move {
            match child.wait().await {
                Ok(status) if !status.success() => log::warn!("worker {pid} ended with {status}"),
                _ => log::debug!("worker {pid} exited"),
            }
        });
        let control = std::os::unix::net::UnixStream::from(daemon_end);
        control.set_nonblocking(true)?;
        Ok(Self { process: process?, control: UnixStream::from_std(control)?, exit_task, adapter_inodes })
    }

    /// Whether the process is running, and can open the current RDMA adapters.
    pub fn is_usable(&self) -> bool {
        let is_running = self.control.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        is_running && self.adapter_inodes == list_adapter_inodes()
    }
}

fn build_command(spec: &WorkerSpec, minor_numbers: &[u32], policy: WorkerPolicy) -> Command {
    let WorkerSpec { request, devices, is_warm } = spec;
    let inherited_variables = std::env::vars_os().filter(|(name, _)| {
        INHERITED_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    });
    let flags = [
        ("--nvml", request.library == Library::Nvml),
        ("--warm", *is_warm),
        ("--public", policy.is_public),
        ("--storage", policy.has_tenant_storage),
    ];
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("gpu-serverd")
        .args(["worker", "--window", &u8::from(request.window).to_string()])
        .args(flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag))
        .args(minor_numbers.iter().map(|minor| format!("--minor={minor}")))
        .env_clear()
        .envs(inherited_variables)
        .env(JIT_CACHE_VARIABLE, get_jit_cache_bytes().to_string())
        .envs(&request.environment)
        .envs((!devices.is_empty()).then(|| (VISIBLE_DEVICES, devices.join(","))))
        .env("CUDA_CACHE_PATH", format!("/proc/self/fd/{JIT_CACHE_FD}"))
        .current_dir("/")
        // Workers outlive the daemon, so Ctrl-C in its terminal must not reach them.
        .process_group(0)
        .stdout(Stdio::null());
    bind_to_nearest_cpus(&mut command, devices);
    command
}

pub fn get_jit_cache_bytes() -> u64 {
    std::env::var(JIT_CACHE_VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_JIT_CACHE_BYTES)
}

fn get_minor_number(uuid: &str) -> anyhow::Result<u32> {
    NvmlDevice::open(uuid)?.get_minor_number().ok().with_context(|| format!("NVML reports no device file for {uuid}"))
}

/// The inode of a device file changes when its adapter is recreated.
fn list_adapter_inodes() -> BTreeSet<u64> {
    std::fs::read_dir("/dev/infiniband").into_iter().flatten().flatten().map(|entry| entry.ino()).collect()
}
