//! A snapshot of the GPU servers' status and usage, for the listing commands and `outboard top`.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use outboard_config::KeyDirectory;
use outboard_lease::{Error, Servers};
use outboard_protocol::lease::{ByteSize, Gpu, ServerStatus, UsageEntry};
use serde::Serialize;

use super::connection::GpuCluster;
use crate::{cluster, table};

#[derive(clap::Args)]
pub struct QueryArgs {
    /// The servers to query [default: all]
    nodes: Vec<String>,
    /// Print everything as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    connection: cluster::Args,
}

impl QueryArgs {
    pub fn select_servers(&self) -> Result<Servers> {
        let identities = [KeyDirectory::admin_path, KeyDirectory::reader_path, KeyDirectory::tenant_path];
        GpuCluster::open(&self.connection, &identities)?.select_servers(&self.nodes)
    }
}

/// The status of each server that responded, with its entries of type `T`.
pub struct ClusterSnapshot<T = UsageEntry> {
    pub servers: Vec<(ServerStatus, Vec<T>)>,
    failures: Vec<Error>,
}

#[derive(Serialize)]
pub struct GpuRow<'a> {
    node: &'a str,
    index: usize,
    #[serde(flatten)]
    gpu: &'a Gpu,
    #[serde(rename = "free")]
    free_bytes: u64,
    /// The memory of all programs, leased or not.
    #[serde(rename = "used")]
    used_bytes: u64,
}

impl<T> ClusterSnapshot<T> {
    /// A node that responded at several addresses appears once.
    pub fn from_responses(responses: Vec<Result<(Vec<T>, ServerStatus), Error>>) -> Self {
        let mut snapshot = Self { servers: Vec::new(), failures: Vec::new() };
        for response in responses {
            match response {
                Ok((_, status)) if snapshot.servers.iter().any(|(known, _)| known.node == status.node) => {}
                Ok((entries, status)) => snapshot.servers.push((status, entries)),
                Err(error) => snapshot.failures.push(error),
            }
        }
        snapshot
    }

    /// Returns a line for each server that failed or has no GPUs.
    pub fn list_problems(&self) -> Vec<String> {
        let describe = |(status, _): &(ServerStatus, _)| Some(format!("{}: {}", status.node, status.problem.as_ref()?));
        let lines = self.failures.iter().map(Error::to_string).chain(self.servers.iter().filter_map(describe));
        lines.map(|line| line.replace(char::is_control, " ")).collect()
    }

    /// Returns the addresses of the servers that failed.
    pub fn list_failed_servers(&self) -> Vec<String> {
        let get_address = |error: &Error| match error {
            Error::Server { server, .. } | Error::UnsupportedRequest { server } => Some(server.clone()),
            _ => None,
        };
        self.failures.iter().filter_map(get_address).collect()
    }

    /// Prints `text` to standard output and the problems to standard error. Fails if a server did not respond.
    pub fn print_with_problems(&self, text: &str) -> Result<ExitCode> {
        writeln!(stdout(), "{text}")?;
        self.list_problems().iter().for_each(|problem| eprintln!("outboard: {problem}"));
        Ok(crate::runtime::exit_code_from_success(self.failures.is_empty()))
    }
}

impl ClusterSnapshot {
    pub fn fetch_usage(servers: &Servers, deadline: Option<Instant>) -> Self {
        Self::from_responses(servers.call_all(deadline, |mut client| Ok((client.list_usage()?, client.status))))
    }

    pub fn list_gpu_rows(&self) -> Vec<GpuRow<'_>> {
        let mut rows = Vec::new();
        for (status, entries) in &self.servers {
            for (index, gpu) in status.gpus.iter().enumerate() {
                let used_bytes =
                    entries.iter().filter(|entry| entry.device == gpu.uuid).map(|entry| entry.usage.memory).sum();
                rows.push(GpuRow { node: &status.node, index, gpu, free_bytes: gpu.free_bytes(), used_bytes });
            }
        }
        rows
    }
}

/// Returns `NODE/INDEX` for the device `uuid`.
pub fn format_gpu_id(status: &ServerStatus, uuid: &str) -> String {
    let index = status.gpus.iter().position(|gpu| gpu.uuid == uuid);
    format!("{}/{}", status.node, index.map_or("gone".into(), |index| index.to_string()))
}

pub fn render_gpu_table(rows: &[GpuRow]) -> String {
    let header = ["GPU", "MODEL", "MEMORY", "LEASED", "USED", "FREE", "BUSY", "STATE"];
    let format_row = |GpuRow { node, index, gpu, free_bytes, used_bytes }: &GpuRow| {
        let [memory, leased, used, free] =
            [gpu.memory, gpu.leased, *used_bytes, *free_bytes].map(|bytes| ByteSize(bytes).to_string());
        let model = gpu.mig.as_ref().map_or_else(|| gpu.name.clone(), |profile| format!("MIG {profile}"));
        let busy = gpu.utilization.map_or("-".into(), |percent| format!("{percent}%"));
        let usable_state = if gpu.reserved > 0 { "reserved for a waiting request" } else { "ok" };
        let state = gpu.unavailable_reason.clone().unwrap_or(usable_state.into());
        [format!("{node}/{index}"), model, memory, leased, used, free, busy, state]
    };
    table::render(header, rows.iter().map(format_row))
}

/// Formats the time since the Unix timestamp `start_seconds`, in the largest unit that gives a value of at least 2.
pub fn format_age(start_seconds: u64) -> String {
    let seconds = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(start_seconds);
    let mut units = [("d", 86400), ("h", 3600), ("m", 60)].into_iter();
    let (suffix, unit_seconds) = units.find(|(_, unit_seconds)| seconds >= 2 * unit_seconds).unwrap_or(("s", 1));
    format!("{}{suffix}", seconds / unit_seconds)
}
