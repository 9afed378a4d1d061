//! `outboard gpu programs` and `outboard gpu kill`.

use std::process::ExitCode;
use std::str::FromStr;

use anyhow::Result;
use outboard_config::KeyDirectory;
use outboard_protocol::lease::{ByteSize, Program, Request, ServerStatus};
use serde::Serialize;

use super::connection::GpuCluster;
use super::snapshot::{ClusterSnapshot, QueryArgs, format_age, format_gpu_id};
use crate::{cluster, table};

#[derive(Serialize)]
struct ProgramRow<'a> {
    node: &'a str,
    #[serde(skip)]
    status: &'a ServerStatus,
    #[serde(flatten)]
    program: &'a Program,
}

pub fn list_programs(args: &QueryArgs) -> Result<ExitCode> {
    let responses = args.select_servers()?.call_all(None, |mut client| Ok((client.list_programs()?, client.status)));
    let snapshot = ClusterSnapshot::from_responses(responses);
    let rows = snapshot.servers.iter().flat_map(|(status, programs)| {
        programs.iter().map(move |program| ProgramRow { node: &status.node, status, program })
    });
    let rows: Vec<_> = rows.collect();
    snapshot.print_with_problems(&if args.json { serde_json::to_string_pretty(&rows)? } else { render_table(&rows) })
}

fn render_table(rows: &[ProgramRow]) -> String {
    let format_row = |ProgramRow { node, status, program }: &ProgramRow| {
        let gpu_ids: Vec<_> = program.devices.iter().map(|uuid| format_gpu_id(status, uuid)).collect();
        let has_client_info = program.started_at > 0;
        [
            format!("{node}:{}", program.id),
            program.tenant.clone(),
            program.holder.clone().unwrap_or("-".into()),
            gpu_ids.join(","),
            ByteSize(program.memory).to_string(),
            if has_client_info { program.client_address.clone() } else { "-".into() },
            if has_client_info { format_age(program.started_at) } else { "-".into() },
        ]
    };
    table::render(["PROGRAM", "TENANT", "HOLDER", "GPU", "USED", "CLIENT", "AGE"], rows.iter().map(format_row))
}

#[derive(Clone)]
struct ProgramId {
    node: String,
    id: u32,
}

impl FromStr for ProgramId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once(':').and_then(|(node, id)| Some(Self { node: node.into(), id: id.parse().ok()? }));
        parsed.ok_or("write NODE:ID, as `outboard gpu programs` does")
    }
}

#[derive(clap::Args)]
pub struct KillArgs {
    /// The programs, as `outboard gpu programs` names them
    #[arg(required = true, value_name = "NODE:ID")]
    programs: Vec<ProgramId>,
    #[command(flatten)]
    connection: cluster::Args,
}

/// A failure for one program does not skip the others.
pub fn kill_programs(args: &KillArgs) -> Result<ExitCode> {
    let cluster = GpuCluster::open(&args.connection, &[KeyDirectory::admin_path])?;
    let mut exit_code = ExitCode::SUCCESS;
    for &ProgramId { ref node, id } in &args.programs {
        let kill = || anyhow::Ok(cluster.connect_to_node(node)?.send_request::<()>(&Request::KillProgram { id })?);
        if let Err(error) = kill() {
            eprintln!("outboard: cannot kill {node}:{id}: {error:#}");
            exit_code = ExitCode::FAILURE;
        }
    }
    Ok(exit_code)
}
