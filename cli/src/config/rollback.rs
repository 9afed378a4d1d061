//! `outboard config rollback`

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::{ClusterFile, Strictness};

use super::apply::{ApplyOptions, apply_file, check_caller};
use super::history::{fetch_history, find_revision};
use super::last_applied::LastApplied;
use super::preflight::ClusterSnapshot;
use crate::cluster;
use crate::key::revoke::format_revoked_tables;
use crate::runtime::exit_code_from_success;

#[derive(clap::Args)]
pub struct Args {
    /// The config's number in `outboard config history` [default: the one before the active config]
    number: Option<u64>,
    #[command(flatten)]
    options: ApplyOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let current = &cluster.file;
    check_caller(&cluster, current)?;
    let history = fetch_history(&cluster, None).await?;
    let revisions = || history.iter().rev().map(|entry| &entry.revision);
    let target = match args.number {
        Some(number) => find_revision(&history, number)?,
        None => {
            let active_text = revisions().next().map(|active| &active.text);
            revisions().find(|revision| Some(&revision.text) != active_text).context("there is no earlier config")?
        }
    };
    let last_applied = LastApplied::load(current, current);
    ensure!(
        args.options.force || revisions().chain(last_applied.revision()).any(|revision| revision.text == current.text),
        "{} has edits that were never applied, and a rollback overwrites it; copy it elsewhere, and pass --force",
        current.path.display()
    );

    let restored =
        ClusterFile::from_text(&current.path, target.text.clone(), Strictness::Strict).with_context(|| {
            format!("cannot restore config {0}; edit the output of `config get --number {0}`", target.number)
        })?;
    let snapshot = ClusterSnapshot::fetch(&cluster, &restored.config, None).await;
    let missing_keys = snapshot.find_missing_revocations(&cluster, &restored.config).await;
    let mut revoked: BTreeMap<_, _> = missing_keys.into_iter().map(|key| (key, None)).collect();
    revoked.extend(current.config.revoked.iter().map(|entry| (entry.key.to_ascii_lowercase(), entry.holder.clone())));
    let tables = format_revoked_tables(&restored.config, &Vec::from_iter(revoked));
    let restored = ClusterFile::from_text(&current.path, restored.text + &tables, Strictness::Strict)?;
    println!("Restoring config {}.", target.number);
    apply_file(&cluster, restored, &current.text, &snapshot, &args.options).await.map(exit_code_from_success)
}
