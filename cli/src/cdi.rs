//! `outboard cdi`: writes a Container Device Interface spec that gives a container the client and a tenant's identity.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use outboard_appliance::paths::find_client_library_directory;
use outboard_cdi::{LIBRARY_NAMES, USERFAULTFD_PATH, build_client_device};
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::{ClusterFile, Endpoint};
use outboard_identity::Identity;
use outboard_link::settings::ClientFile;
use serde_json::{Value, json};

const CDI_KIND: &str = "outboard.org/gpu";

#[derive(clap::Args)]
pub struct Args {
    /// The client file, which names the GPU servers and the identity that containers use
    #[arg(long, value_name = "FILE", default_value = ClientFile::PATH)]
    client: PathBuf,
    /// Use the servers of this cluster file instead, and keys/tenant.pem beside it
    #[arg(long, value_name = "FILE", conflicts_with = "client")]
    config: Option<PathBuf>,
    /// The spec to write or replace
    #[arg(long, value_name = "FILE", default_value = "/etc/cdi/outboard.json")]
    out: PathBuf,
    /// Do not give containers /dev/userfaultfd. Managed and mapped memory is then slower
    #[arg(long)]
    no_userfaultfd: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut client = match &args.config {
        None => ClientFile::load(&args.client)?,
        Some(path) => {
            let file = ClusterFile::load(path)?;
            let servers = file.config.gpu_servers().map(|node| node.gpu_endpoint().to_string()).collect();
            ClientFile { servers, identity: file.keys().tenant_path(), link: None, lease: None }
        }
    };
    ensure!(!client.servers.is_empty(), "the cluster has no node with the role gpu-server; add one");
    Identity::load(&client.identity)?;
    client.identity = std::path::absolute(&client.identity)?;
    let client_directory = find_client_library_directory()?;
    let has_client = client_directory.join(LIBRARY_NAMES[0]).exists();
    ensure!(has_client, "the client is not in {}; run `make dist`", client_directory.display());

    // A runtime refuses to start a container whose spec names a device that the host lacks.
    let has_userfaultfd = !args.no_userfaultfd && Path::new(USERFAULTFD_PATH).exists();
    let spec = build_spec(&client, &client_directory, &list_rdma_devices(), has_userfaultfd);
    // Container runtimes watch the directory, so the write must be atomic.
    write_if_changed(&args.out, format!("{spec:#}\n"), MODE_PUBLIC)?;
    println!("Wrote {}. Start containers with --device {CDI_KIND}=all.", args.out.display());
    if client.servers.iter().all(|server| server.parse().is_ok_and(|endpoint: Endpoint| endpoint.host.is_loopback())) {
        println!("The servers are on loopback, so containers need --network host too.");
    }
    Ok(ExitCode::SUCCESS)
}

fn list_rdma_devices() -> Vec<PathBuf> {
    let paths = fs::read_dir("/dev/infiniband").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| path.to_string_lossy().contains("/uverbs")).collect();
    paths.sort();
    paths
}

fn build_spec(client: &ClientFile, client_directory: &Path, rdma_devices: &[PathBuf], has_userfaultfd: bool) -> Value {
    let mut devices = vec![build_client_device("all", client, client_directory, has_userfaultfd)];
    if !rdma_devices.is_empty() {
        let nodes: Vec<_> = rdma_devices.iter().map(|path| json!({ "path": path.to_string_lossy() })).collect();
        devices.push(json!({ "name": "rdma", "containerEdits": { "deviceNodes": nodes } }));
    }
    outboard_cdi::build_spec(CDI_KIND, &devices)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_devices(has_userfaultfd: bool) -> Value {
        let servers = vec!["a:1".into(), "b:2".into()];
        let client = ClientFile { servers, identity: "/keys/t.pem".into(), link: None, lease: Some("vm".into()) };
        build_spec(&client, "/lib".as_ref(), &["/dev/infiniband/uverbs0".into()], has_userfaultfd)["devices"].take()
    }

    #[test]
    fn client_settings_become_variables() {
        let expected = ["OUTBOARD_SERVER=a:1,b:2", "OUTBOARD_IDENTITY=/etc/outboard/tenant.pem", "OUTBOARD_LEASE=vm"];
        assert_eq!(build_devices(false)[0]["containerEdits"]["env"], json!(expected));
    }

    #[test]
    fn userfaultfd_is_open_to_every_user() {
        let expected = json!([{ "path": "/dev/userfaultfd", "fileMode": 438, "permissions": "rw" }]);
        assert_eq!(build_devices(true)[0]["containerEdits"]["deviceNodes"], expected);
    }

    #[test]
    fn rdma_is_a_separate_device() {
        let devices = build_devices(false);
        assert_eq!(devices[0]["containerEdits"]["deviceNodes"], Value::Null);
        assert_eq!(devices[1]["containerEdits"]["deviceNodes"], json!([{ "path": "/dev/infiniband/uverbs0" }]));
    }
}
