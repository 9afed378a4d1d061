//! `outboard verify-probe`: measures the path from this machine to one GPU. `noded` runs it on a VM host.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use outboard_config::fabric::{Medium, derive_node_address};
use outboard_config::{ClusterFile, Name, Node, Strictness};
use outboard_identity::{Identity, node_server_name};
use outboard_kit::list_server_endpoints;
use outboard_link::{LinkKind, TlsSession, rdma};
use outboard_protocol::handshake::{ClientHello, OpenRequest, OpenResponse, TransportRequest};
use outboard_protocol::rdma::Route;
use outboard_topology::{RdmaPort, list_rdma_ports};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::timeout;

use super::cuda::Speed;

/// Longer than the server's own limit on starting a worker.
pub const PROGRAM_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    config: PathBuf,
    #[arg(long)]
    identity: PathBuf,
    /// This machine's node
    #[arg(long)]
    host: Name,
    #[arg(long)]
    server: String,
    #[arg(long)]
    gpu: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub server_address: String,
    pub link: LinkKind,
    #[serde(flatten)]
    pub speed: Speed,
    /// The ports of an RDMA link.
    pub route: Option<Route>,
    /// Why the link is TCP.
    pub rdma_error: Option<String>,
    pub host_ports: Vec<RdmaPort>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let file = ClusterFile::load_with(&args.config, Strictness::Lenient)?;
    let probe = Probe { file: &file, identity_path: &args.identity, host: Some(&args.host) };
    println!("{}", serde_json::to_string(&probe.measure(file.require_node(&args.server)?, &args.gpu).await?)?);
    Ok(ExitCode::SUCCESS)
}

pub struct Probe<'a> {
    pub file: &'a ClusterFile,
    pub identity_path: &'a Path,
    /// This machine's node, if it is one.
    pub host: Option<&'a Name>,
}

impl Probe<'_> {
    /// Fails if the CUDA program fails on every link, or computes a wrong result on any.
    pub async fn measure(&self, server: &Node, gpu_uuid: &str) -> Result<Measurement> {
        let (session, server_address) = self.connect(server)?;
        let run_program = async |link| anyhow::Ok((link, self.run_program(&server_address, gpu_uuid, link).await?));
        let (mut route, mut rdma_error) = (None, None);
        let (link, speed) = if self.host == Some(&server.name) || server.host().is_loopback() {
            drop(session);
            run_program(LinkKind::Shm).await?
        } else {
            let rdma_result = match request_route(session, gpu_uuid) {
                Ok(offered) => run_program(LinkKind::Rdma).await.inspect(|_| route = Some(offered)),
                Err(error) => Err(error),
            };
            match rdma_result {
                Err(error) if !error.to_string().contains("wrong result") => {
                    rdma_error = Some(error.to_string());
                    run_program(LinkKind::Tcp).await?
                }
                other => other?,
            }
        };
        Ok(Measurement { server_address, link, speed, route, rdma_error, host_ports: list_rdma_ports("/".as_ref()) })
    }

    /// Tries the server's addresses in the order that a guest of this machine would.
    fn connect(&self, server: &Node) -> Result<(TlsSession, String)> {
        let (config, tls) = (&self.file.config, Identity::load(self.identity_path)?.client_config()?);
        let has_fabric_address = |&medium: &Medium| {
            let address = self.host.map(|host| derive_node_address(&config.cluster.name, host, medium).0.addr());
            address.is_some_and(|address| UdpSocket::bind((address, 0)).is_ok())
        };
        let medium = [Medium::Infiniband, Medium::Ethernet].into_iter().find(has_fabric_address);
        let on_fabric =
            list_server_endpoints(config, &[server], medium).into_iter().next().filter(|_| medium.is_some());
        let open = |address: String| match TlsSession::open(&address, &tls, &node_server_name(&server.name)) {
            Ok(session) => Ok((session, address)),
            Err(error) => Err(anyhow!("cannot connect to {address}: {error}")),
        };
        on_fabric
            .and_then(|endpoint| open(endpoint.to_string()).ok())
            .map_or_else(|| open(server.gpu_endpoint().to_string()), Ok)
    }

    async fn run_program(&self, server_address: &str, gpu_uuid: &str, link: LinkKind) -> Result<Speed> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("outboard").arg("verify-cuda").kill_on_drop(true).env_remove(outboard_lease::LEASE_VARIABLE);
        command.env("OUTBOARD_SERVER", server_address).env("OUTBOARD_IDENTITY", self.identity_path);
        command.env("OUTBOARD_LINK", link.to_string()).env("CUDA_VISIBLE_DEVICES", gpu_uuid);
        let output = timeout(PROGRAM_TIMEOUT, command.output()).await.ok();
        let output = output
            .with_context(|| format!("the CUDA program did not finish within {PROGRAM_TIMEOUT:?} over {link}"))??;
        let messages = String::from_utf8_lossy(&output.stderr).trim().replace("outboard: ", "").replace('\n', "; ");
        ensure!(output.status.success(), "{}", if messages.is_empty() { output.status.to_string() } else { messages });
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

/// Repeats the client's negotiation up to the server's choice of ports, which starts no worker.
fn request_route(mut session: TlsSession, gpu_uuid: &str) -> Result<Route> {
    let ports = rdma::list_usable_ports(session.socket().local_addr()?)?;
    let environment = [("CUDA_VISIBLE_DEVICES".to_owned(), gpu_uuid.to_owned())].into();
    session.request::<OpenResponse>(&ClientHello::Open(OpenRequest { environment, ..OpenRequest::default() }))?;
    Ok(session.request(&TransportRequest::Rdma(ports))?)
}
