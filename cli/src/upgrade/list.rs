//! `outboard upgrade --list`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::Node;
use outboard_dbus::upgrade::Slot;
use serde::Serialize;

use super::slots::query_slots;
use crate::cluster::{Cluster, run_concurrently};

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    slots: Vec<Slot>,
}

pub async fn run(cluster: &Cluster, nodes: &[&Node], json: bool) -> Result<ExitCode> {
    let rows = run_concurrently(nodes.iter().map(async |node| {
        let slots = async { query_slots(&cluster.create_remote(node)?).await }.await;
        let error = slots.as_ref().err().map(|error| format!("{error:#}"));
        Row { name: node.name.to_string(), error, slots: slots.unwrap_or_default() }
    }))
    .await;
    writeln!(stdout(), "{}", if json { serde_json::to_string_pretty(&rows)? } else { format_table(&rows) })?;
    for Row { name, error, .. } in rows.iter().filter(|_| !json) {
        error.iter().for_each(|error| eprintln!("{name}: {}", error.replace(char::is_control, " ")));
    }
    Ok(crate::runtime::exit_code_from_success(rows.iter().all(|row| row.error.is_none())))
}

fn format_table(rows: &[Row]) -> String {
    let mut table = Vec::new();
    for Row { name, error, slots } in rows {
        if slots.is_empty() {
            let state = if error.is_some() { "unreachable" } else { "netbooted" };
            table.push([name, "", state, "", "", ""].map(String::from));
        }
        for slot in slots {
            let built = match jiff::Timestamp::from_second(slot.built.cast_signed()) {
                _ if slot.image.is_empty() => String::new(),
                Ok(time) if slot.built > 0 => time.to_string(),
                _ => "flashed".to_owned(),
            };
            let slot_cell = format!("{}{}", slot.name, if slot.running { " (running)" } else { "" });
            table.push([
                name.clone(),
                slot_cell,
                slot.state.clone(),
                format!("{:.8}", slot.image),
                slot.version.clone(),
                built,
            ]);
        }
    }
    crate::table::render(["NODE", "SLOT", "STATE", "IMAGE", "VERSION", "BUILT"], table)
}
