//! `image-build serve`

use std::{
    fs::{self, Permissions},
    net::{Ipv4Addr, SocketAddrV4},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use outboard_config::{ClusterFileWatcher, Strictness};
use outboard_identity::Authority;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use super::revocation::check_not_revoked;
use crate::netboot::{
    dnsmasq::{AddressRange, Dnsmasq, Network},
    files, http,
    listener::{Listener, MAX_CONNECTIONS},
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: super::options::Build,
    /// The network interface that is connected to the nodes
    #[arg(long, value_name = "NAME")]
    interface: outboard_config::LinkName,
    /// Serve what `image-build netboot` wrote here [default: build it now]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["node", "refresh"])]
    files: Option<PathBuf>,
    /// Act as the network's only DHCP server, and assign these addresses [default: run beside an existing server]
    #[arg(long, value_name = "FIRST-LAST")]
    dhcp: Option<AddressRange>,
    /// The default gateway to announce with --dhcp [default: none]
    #[arg(long, value_name = "ADDRESS", requires = "dhcp")]
    gateway: Option<Ipv4Addr>,
    /// The HTTP port for boot files and enrollment
    #[arg(long, value_name = "PORT", default_value_t = http::DEFAULT_PORT)]
    http_port: u16,
}

pub fn run(args: &Args) -> Result<()> {
    let watcher = ClusterFileWatcher::open(&args.build.cluster.load()?.path, Strictness::Strict)?;
    let file = watcher.current();
    Authority::load(&file.keys().signer_path())?;
    check_not_revoked(&file, &file.keys().signer_path(), "no node would accept the certificates that it issues")?;
    let network = Network::from_interface(args.interface.as_str(), args.dhcp, args.gateway)?;

    // dnsmasq reads the boot loaders as an unprivileged user, which may have no access to the operator's directories.
    let temp_directory = tempfile::Builder::new().prefix("outboard-serve").tempdir()?;
    fs::set_permissions(&temp_directory, Permissions::from_mode(0o755))?;
    let dir = args.files.clone().unwrap_or_else(|| temp_directory.path().join("files"));
    if args.files.is_none() {
        let (nodes, builder) = args.build.prepare(&file)?;
        files::write_netboot_files(&builder, &nodes, &dir)?;
    }
    files::copy_loaders(&dir, &temp_directory.path().join("tftp"))?;
    for node in file.config.nodes.iter().filter(|node| node.mac.is_none()) {
        log::warn!("{} has no mac in the cluster file, so it cannot netboot", node.name);
    }

    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(serve_until_signal(watcher, &network, args.http_port, dir, temp_directory.path()))
}

async fn serve_until_signal(
    watcher: ClusterFileWatcher,
    network: &Network,
    port: u16,
    files: PathBuf,
    temp_directory: &Path,
) -> Result<()> {
    let address = SocketAddrV4::new(network.subnet.addr(), port);
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let url = format!("http://{}", listener.local_addr()?);
    let listener = Listener::new(listener, MAX_CONNECTIONS);
    let router = http::create_router(watcher.clone(), files, url.clone());
    let mut http_server = tokio::spawn(axum::serve(listener, router).into_future());

    let mut dnsmasq = Dnsmasq::new(temp_directory);
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    log::info!("serving on {} and at {url}", network.interface);
    let mut file = watcher.current();
    loop {
        if watcher.refresh(&mut file) {
            log::info!("reloaded the cluster file");
        }
        dnsmasq.ensure_running(network.format_dnsmasq_config(&file.config, &url)).await?;
        tokio::select! {
            () = tokio::time::sleep(RELOAD_INTERVAL) => {}
            result = &mut http_server => bail!("the HTTP server stopped: {result:?}"),
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hang_up.recv() => break,
        }
    }
    dnsmasq.stop().await
}
