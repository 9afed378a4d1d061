//! `outboard config apply`

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_config::vm::{Vm, compute_generation_key};
use outboard_config::{ClusterFile, Node, Strictness, read_cluster_text};
use outboard_dbus::node::Revision;
use outboard_identity::{Certificate, Role};
use outboard_replication::apply::{Impact, choose_number};

use super::last_applied::LastApplied;
use super::preflight::ClusterSnapshot;
use super::rollout::Rollout;
use crate::cluster::{self, Cluster, report_outcome, run_concurrently};
use crate::confirm::confirm;
use crate::files::replace_contents;
use crate::key::renew::renew_expiring_certificates;
use crate::key::revoke::{describe_key, format_revoked_tables};
use crate::runtime::exit_code_from_success;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file to apply [default: the one that --config names]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: ApplyOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args, Default)]
pub struct ApplyOptions {
    /// Do not ask before stopping a VM, abandoning a disk or widening access
    #[arg(short, long)]
    yes: bool,
    /// Apply a file that undoes changes which it has not seen, or that shrinks a disk
    #[arg(long)]
    pub force: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (cluster, file) = args.cluster.open_for(args.file.as_deref())?;
    let text_on_disk = file.text.clone();
    Ok(exit_code_from_success(check_and_apply(&cluster, file, &text_on_disk, &args.options).await?))
}

/// Replaces the text of the cluster's own file with `text` and applies it, as `outboard config apply` would.
pub async fn apply_edited_text(cluster: &Cluster, text: String, assume_yes: bool) -> Result<()> {
    let file = ClusterFile::from_text(&cluster.file.path, text, Strictness::Strict).context("nothing was changed")?;
    let options = ApplyOptions { yes: assume_yes, ..ApplyOptions::default() };
    let is_complete = check_and_apply(cluster, file, &cluster.file.text, &options).await?;
    ensure!(
        is_complete,
        "not every node has the new config; when all are reachable, run the command again, or after a removal \
         `outboard config apply`"
    );
    Ok(())
}

async fn check_and_apply(
    cluster: &Cluster,
    file: ClusterFile,
    text_on_disk: &str,
    options: &ApplyOptions,
) -> Result<bool> {
    let last_applied = LastApplied::load(&cluster.file, &file);
    check_caller(cluster, &file)?;
    let snapshot = ClusterSnapshot::fetch(cluster, &file.config, last_applied.revision()).await;
    if !options.force {
        snapshot.check_not_stale(&file, last_applied.revision()).await?;
    }
    let missing_keys = snapshot.find_missing_revocations(cluster, &file.config).await;
    let missing_keys: Vec<_> = missing_keys.into_iter().map(|key| (key, None)).collect();
    ensure!(
        missing_keys.is_empty(),
        "{} lacks keys that the cluster has revoked, and a revocation is permanent; add this to the file:\n{}",
        file.path.display(),
        format_revoked_tables(&file.config, &missing_keys)
    );
    apply_file(cluster, file, text_on_disk, &snapshot, options).await
}

pub fn check_caller(cluster: &Cluster, file: &ClusterFile) -> Result<()> {
    let caller = cluster.identity.peer();
    ensure!(caller.role == Role::Admin, "{caller} may not apply a config; use an admin's identity");
    ensure!(
        !file.config.is_revoked(&cluster.identity.certificate()?.fingerprint),
        "this file revokes your own key; issue another with `outboard key admin NAME`, and pass that as --identity"
    );
    Ok(())
}

/// Shows the plan for `file`, and applies it once confirmed. The text that is applied replaces `text_on_disk`.
/// Returns whether every node has it.
pub async fn apply_file(
    cluster: &Cluster,
    file: ClusterFile,
    text_on_disk: &str,
    snapshot: &ClusterSnapshot,
    options: &ApplyOptions,
) -> Result<bool> {
    snapshot.check_vm_names(cluster, &file.config)?;
    snapshot.check_renames(cluster, &file.config).await?;
    let removed_keys = snapshot.find_removed_keys(cluster, &file.config);
    let describe_generation =
        |vm: &Vm| (compute_generation_key(&vm.name, vm.generation), Some(format!("{} (removed VM)", vm.name)));
    let generations: BTreeSet<_> = snapshot.list_removed_vms(&file.config).map(describe_generation).collect();
    let tables =
        format_revoked_tables(&file.config, &Vec::from_iter(removed_keys.iter().map(describe_key).chain(generations)));
    let file = ClusterFile::from_text(&file.path, format!("{}{tables}", file.text), Strictness::Strict).with_context(
        || format!("cannot revoke the keys of removed VMs and tenants; add this to the file manually:\n{tables}"),
    )?;
    let changes = snapshot.plan(&file);
    if !changes.is_empty() {
        println!("Plan:");
        changes.iter().for_each(|change| println!("  {change}"));
    }
    let is_possible = options.force || changes.iter().all(|change| change.impact != Impact::Invalid);
    ensure!(is_possible, "the last change in the plan cannot take effect; correct the file, or pass --force");
    if options.dry_run {
        return Ok(true);
    }
    confirm(
        "Apply the changes marked `!`?",
        options.yes || changes.iter().all(|change| change.impact == Impact::Routine),
    )?;
    if file.text != text_on_disk {
        ensure!(read_cluster_text(&file.path)? == text_on_disk, "{} has just changed; run again", file.path.display());
        replace_contents(&file.path, &file.text)?;
        println!("Updated {}.", file.path.display());
    }
    remove_vm_key_files(cluster, &removed_keys);
    let success = roll_out(cluster, &file, snapshot).await?;
    renew_expiring_certificates(cluster).await;
    Ok(success)
}

/// Removes the files of revoked VM keys, so that a later VM with the same name is issued a new key.
fn remove_vm_key_files(cluster: &Cluster, revoked: &[Certificate]) {
    let keys = cluster.file.keys();
    for holder in revoked.iter().flat_map(|certificate| &certificate.holder).filter(|holder| holder.is_vm) {
        for path in [keys.vm_path(&holder.name), keys.named_tenant_path(&holder.name)] {
            if Certificate::load(&path).is_ok_and(|certificate| certificate.holder.as_ref() == Some(holder)) {
                // If this fails, the next use of the file reports that it is revoked.
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// Returns whether every node of `file` has committed it, and every reachable removed node has stopped its VMs.
async fn roll_out(cluster: &Cluster, file: &ClusterFile, snapshot: &ClusterSnapshot) -> Result<bool> {
    let last_applied = LastApplied::load(&cluster.file, file);
    let running = snapshot.list_reachable().map(|node| &node.active.revision);
    let known: Vec<_> = running.chain(last_applied.all_revisions()).collect();
    let number = choose_number(&file.text, &known, &cluster.identity, &file.config.revoked_keys().collect());
    let mut revision = Revision { number, text: file.text.clone(), signature: String::new() };
    revision.signature = cluster.identity.sign(&revision.signed_bytes())?;
    // Nodes that have the same signature have nothing to fetch from each other.
    let existing = known.iter().find(|known| (known.number, &known.text) == (number, &revision.text));
    let revision = existing.map_or(revision, |&existing| existing.clone());
    let trial_timeout = Duration::from_secs(file.config.cluster.rollback_seconds.into());
    let rollout = Rollout { cluster, revision, trial_timeout };

    let renames: Vec<_> = snapshot.find_renamed_nodes(&file.config).collect();
    // Removed nodes come first, so that their VMs are stopping before another host starts them.
    let removals = run_concurrently(snapshot.removed.iter().map(async |(node, result)| match result {
        Ok(current) => match renames.iter().find(|(old, _)| old.name == node.name) {
            Some((old, new)) => report_outcome(&old.name, rollout.rename_node(old, new, current).await),
            None => report_outcome(&node.name, rollout.apply_to_removed_node(node, current).await),
        },
        Err(error) => {
            eprintln!("{}: {error:#}\n  This removed node stops its VMs when it next reaches a peer.", node.name);
            true
        }
    }))
    .await;
    let has_reachable_member = snapshot.members.iter().any(Result::is_ok);
    let members = file.config.nodes.iter().zip(&snapshot.members);
    let members = members.filter(|(node, _)| renames.iter().all(|(_, new)| new.name != node.name));
    let updates = run_concurrently(members.map(async |(node @ Node { name, .. }, result)| match result {
        Ok(current) => report_outcome(name, rollout.apply_to_node(node, current).await),
        Err(error) => {
            let hint =
                if has_reachable_member { "If it is off, it will fetch this config from its peers. " } else { "" };
            eprintln!("{name}: {error:#}\n  {hint}If it is at another address, add --at {name}=ADDRESS.");
            false
        }
    }))
    .await;
    if (updates.contains(&true) || (!renames.is_empty() && !removals.contains(&false)))
        && let Err(error) = last_applied.save(&rollout.revision)
    {
        eprintln!("outboard: cannot record which config was applied: {error:#}");
    }
    Ok(!removals.contains(&false) && !updates.contains(&false))
}
