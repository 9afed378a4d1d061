//! `outboard key renew`. Only the operator has the root key, so renewals start here. No private key changes or is sent.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::{ClusterFile, Node};
use outboard_dbus::Remote;
use outboard_dbus::node::NodeProxy;
use outboard_identity::{Authority, Certificate, Identity, Role};

use super::expiry::{ValidityArgs, format_date};
use crate::cluster::{self, Cluster, from_dbus_error, run_concurrently};
use crate::files::replace_contents;
use crate::runtime::exit_code_from_success;

#[derive(clap::Args)]
pub struct Args {
    /// Key files to renew now [default: those of the nodes, the VMs and `outboard init` that expire within two years]
    files: Vec<PathBuf>,
    #[command(flatten)]
    validity: ValidityArgs,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let file = args.cluster.load_file()?;
    let authority = Authority::load(&file.keys().authority_path())?;
    if !args.files.is_empty() {
        args.files.iter().try_for_each(|path| renew_file(&file, &authority, path, &args.validity))?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(args.validity.days.is_none(), "--days applies only to files that are given as arguments");
    // This comes first, because the admin's own certificate may have expired.
    list_expiring_keys(&file).iter().try_for_each(|path| renew_file(&file, &authority, path, &args.validity))?;
    let cluster = args.cluster.open()?;
    let success = renew_nodes(&cluster, &authority, &cluster.select_nodes(&[])?).await;
    if success {
        println!("No other certificate needs renewal.");
    }
    Ok(exit_code_from_success(success))
}

/// Renews the certificates that expire soon according to the keys directory, if the root key is there. Commands that
/// change the cluster call this when they finish.
pub async fn renew_expiring_certificates(cluster: &Cluster) {
    let (file, keys) = (&cluster.file, cluster.file.keys());
    let Ok(authority) = Authority::load(&keys.authority_path()) else { return };
    for path in list_expiring_keys(file) {
        renew_file(file, &authority, &path, &ValidityArgs::default()).unwrap_or_else(|error| eprintln!("{error:#}"));
    }
    let nodes = file.config.nodes.iter().filter(|node| needs_renewal(file, &keys.node_path(&node.name)));
    renew_nodes(cluster, &authority, &nodes.collect::<Vec<_>>()).await;
}

/// Considers only the identities that last as long as the cluster. Any other may be meant to expire.
fn list_expiring_keys(file: &ClusterFile) -> Vec<PathBuf> {
    let keys = file.keys();
    let vm_paths = file.config.vms.iter().flat_map(|vm| [keys.vm_path(&vm.name), keys.named_tenant_path(&vm.name)]);
    let paths = [keys.admin_path(), keys.reader_path(), keys.tenant_path()].into_iter().chain(vm_paths);
    paths.filter(|path| needs_renewal(file, path)).collect()
}

fn needs_renewal(file: &ClusterFile, path: &Path) -> bool {
    Certificate::load(path)
        .is_ok_and(|certificate| certificate.needs_renewal() && !file.config.is_revoked(&certificate.fingerprint))
}

fn renew_file(file: &ClusterFile, authority: &Authority, path: &Path, validity: &ValidityArgs) -> Result<()> {
    let renew = || {
        let identity = Identity::load(path)?;
        let (certificate, expiry) = (identity.certificate()?, validity.compute_expiry(identity.peer().role)?);
        ensure!(!file.config.is_revoked(&certificate.fingerprint), "the key is revoked");
        let renewed = identity.with_renewed_chain(&authority.renew(&certificate, expiry)?)?;
        file.keys().record_certificate(&renewed.certificate()?)?;
        replace_contents(path, &renewed.to_pem())?;
        Ok(expiry)
    };
    let expiry = renew().with_context(|| format!("cannot renew {}", path.display()))?;
    println!("{}: renewed until {}; replace any copies of it", path.display(), format_date(expiry));
    Ok(())
}

/// Returns whether every node succeeded.
async fn renew_nodes(cluster: &Cluster, authority: &Authority, nodes: &[&Node]) -> bool {
    let results = run_concurrently(nodes.iter().map(|node| renew_node(cluster, authority, node))).await;
    for (node, result) in nodes.iter().zip(&results) {
        if let Err(error) = result {
            eprintln!("{}: cannot check or renew the certificate: {error:#}", node.name);
        }
    }
    results.iter().all(Result::is_ok)
}

async fn renew_node(cluster: &Cluster, authority: &Authority, node: &Node) -> Result<()> {
    // The key that gets certified is the one that has just authenticated as this node.
    let (bus, certificate) = cluster.create_remote(node)?.connect_with_certificate().await?;
    let validity = ValidityArgs::default();
    if certificate.needs_renewal() {
        let expiry = validity.compute_expiry(Role::Node)?;
        let proxy: NodeProxy<'_> = Remote::create_proxy(&bus).await?;
        // A node that enrolled keeps a certificate from the signer, so that revoking the signer still revokes it.
        let renew_with_signer = |_| Authority::load(&cluster.file.keys().signer_path())?.renew(&certificate, expiry);
        let chain = authority.renew(&certificate, expiry).or_else(renew_with_signer)?;
        proxy.renew_certificate(chain).await.map_err(from_dbus_error)?;
        println!("{}: renewed until {}", node.name, format_date(expiry));
    }
    // This comes last, because the local file is what tells a later run that the node needs renewal.
    let path = cluster.file.keys().node_path(&node.name);
    if needs_renewal(&cluster.file, &path) { renew_file(&cluster.file, authority, &path, &validity) } else { Ok(()) }
}
