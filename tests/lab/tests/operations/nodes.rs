//! Clusters with several nodes, numbered from 1.

use outboard_lab::{Hardware, Lab, try_run, wait_for};
use serde_json::Value;

const MACS: [&str; 3] = ["02:ab:cd:00:00:01", "02:ab:cd:00:00:02", "02:ab:cd:00:00:03"];
pub const CLUSTER_TABLE: &str = "[cluster]\nname = 'lab'\nntp = []\nrollback_seconds = 120\n";

pub fn format_node(number: usize, role: &str, extra_keys: &str) -> String {
    let mac = MACS[number - 1];
    format!(
        "\n[[node]]\nname = 'n{number}'\nrole = '{role}'\nmac = '{mac}'\n{extra_keys}\
         link = [{{ name = 'lan', mac = '{mac}', addresses = ['192.0.2.1{number}/24'] }}]\n"
    )
}

pub fn get_hardware(number: usize) -> Hardware<'static> {
    Hardware { mac: MACS[number - 1], ..Hardware::with_args("-m 1536") }
}

/// Waits until every node in the cluster file reports no problem.
#[track_caller]
pub fn wait_for_all_nodes(lab: &Lab) {
    wait_for("every node to be healthy", || {
        let text = try_run(&mut lab.outboard_command("status --json"))?;
        let nodes: Vec<Value> = serde_json::from_str(&text).unwrap();
        if nodes.iter().all(|node| node["health"] == "ok") { Ok(()) } else { Err(text) }
    });
}
