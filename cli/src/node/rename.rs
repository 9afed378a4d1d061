//! `outboard node rename`

use anyhow::{Context, Result, ensure};
use outboard_config::{Name, edit};

use super::remove::{apply_with_revocation, fetch_certificate};
use crate::cluster;
use crate::config::apply::apply_edited_text;

#[derive(clap::Args)]
pub struct Args {
    /// The node's current name
    old: Name,
    /// Its new name
    new: Name,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<()> {
    let (cluster, Args { old, new, yes, .. }) = (args.cluster.open()?, &args);
    let file = &cluster.file;
    // The file has only the new name if an earlier run was interrupted.
    let old_certificate = if file.config.find_node(new.as_str()).is_some() {
        ensure!(file.config.find_node(old.as_str()).is_none(), "the cluster has a node {new} already");
        None
    } else {
        Some(fetch_certificate(&cluster, file.require_node(old.as_str())?).await.context("nothing was changed")?)
    };
    apply_edited_text(&cluster, edit::rename_node(file, old, new), *yes).await?;
    let cluster = args.cluster.open()?;
    apply_with_revocation(&cluster, cluster.file.text.clone(), old, old_certificate, *yes).await
}
