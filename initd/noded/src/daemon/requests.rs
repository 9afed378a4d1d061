//! Handlers for the methods of `org.outboard.Node1` and `org.outboard.Fabric1`.

use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use outboard_appliance::control;
use outboard_config::{Config, Name};
use outboard_dbus::Reply;
use outboard_dbus::fabric::Request as FabricRequest;
use outboard_dbus::node::{Request, Revision};

use super::reconcile::reconcile;
use super::state::{Daemon, call_initd};
use crate::bus::send_reply;
use crate::{fabric, identity};

/// Fails only if the bus does, or if the process cannot restart itself. Any other error is returned to the caller.
pub(super) async fn handle_node_request(daemon: &mut Daemon, request: Request) -> Result<()> {
    match request {
        Request::GetConfig(reply) => send_reply(reply, Ok(daemon.configs.to_active_config())),
        Request::GetConfigHistory(reply) => send_reply(reply, Ok(daemon.configs.history().to_vec())),
        Request::GetRevocations(reply) => {
            let keys = daemon.configs.revoked_keys().iter().cloned().collect();
            send_reply(reply, Ok((keys, daemon.configs.revocation_records())));
        }
        Request::GetLogs(query, reply) => send_reply(reply, Ok(daemon.logs.query_entries(&query))),
        Request::ApplyConfig(revision, reply) => {
            let result = start_trial(daemon, revision);
            let has_started = result.is_ok();
            send_reply(reply, result);
            if has_started {
                daemon.bus.emit_config_changed(daemon.configs.number(), "applied").await?;
                daemon.bus.flush_replies().await;
                daemon.mark_config_changed();
            }
        }
        Request::ConfirmConfig(number, reply) => {
            let was_on_trial = daemon.configs.trial_deadline().is_some();
            let result = daemon.require_identity().and_then(|identity| daemon.configs.confirm(number, &identity));
            if was_on_trial && result.is_ok() {
                daemon.bus.emit_config_changed(number, "confirmed").await?;
            }
            // The properties must show the confirmed config by the time the caller has the reply.
            reconcile(daemon).await?;
            send_reply(reply, result);
        }
        Request::RestartService(service, reply) => {
            send_reply(reply, call_initd(control::Request::Restart { service }).await.map(drop));
        }
        Request::RenewCertificate(chain, reply) => {
            let result = daemon.require_identity().and_then(|identity| identity::renew_certificate(&identity, &chain));
            send_reply(reply, result);
        }
        Request::ReplaceIdentity(key_file, reply) => {
            let result = replace_identity(daemon, &key_file);
            let is_replaced = result.is_ok();
            send_reply(reply, result);
            if is_replaced {
                daemon.bus.flush_replies().await;
                return Err(identity::restart_with_stored_identity());
            }
        }
        Request::ReplaceRoot { key_file, endorsement, reply } => {
            match daemon
                .require_identity()
                .and_then(|current| identity::replace_root(&current, &key_file, &endorsement))
            {
                // The reboot ends every connection and program that the old root authenticated.
                Ok(()) => shut_down(daemon, control::Request::Reboot, reply).await,
                error => send_reply(reply, error),
            }
        }
        Request::Wipe { reply, .. } if identity::is_key_volatile() => {
            send_reply(reply, Err(anyhow!("this node boots from the network, so it has no boot disk to erase")));
        }
        Request::Wipe { power_off, reply } => shut_down(daemon, control::Request::Wipe { power_off }, reply).await,
        Request::Reboot(reply) => shut_down(daemon, control::Request::Reboot, reply).await,
        Request::PowerOff(reply) => shut_down(daemon, control::Request::PowerOff, reply).await,
    }
    Ok(())
}

pub(super) fn handle_fabric_request(daemon: &Daemon, request: FabricRequest) {
    let config = daemon.build_fabric_config();
    match request {
        FabricRequest::GetPorts(reply) => send_reply(reply, Ok(config.map(fabric::list_ports).unwrap_or_default())),
        FabricRequest::ProbeGpu { server, gpu, reply } => {
            let host = config.map(|config| config.node);
            tokio::spawn(async move { send_reply(reply, fabric::probe_gpu(host, &server, &gpu).await) });
        }
        FabricRequest::Diagnose(reply) => send_reply(reply, Ok(config.map(fabric::diagnose_ports).unwrap_or_default())),
    }
}

/// Returns the changes that need a new image.
fn start_trial(daemon: &mut Daemon, revision: Revision) -> Result<Vec<String>> {
    let (old, identity) = (daemon.configs.config().cloned(), daemon.require_identity()?);
    daemon.configs.start_trial(revision, &identity, Instant::now())?;
    let configs = old.zip(daemon.configs.config()).filter(|_| !daemon.configs.is_removed());
    Ok(configs.map(|(old, new)| list_image_changes(&old, new, &identity.peer().name)).unwrap_or_default())
}

fn replace_identity(daemon: &Daemon, key_file: &str) -> Result<()> {
    let is_committed_removal = daemon.configs.is_removed() && daemon.configs.trial_deadline().is_none();
    let config = daemon.configs.config().filter(|_| is_committed_removal);
    let config = config.context("first apply a config that has the new name instead of the old one")?;
    identity::replace_key_file(&*daemon.require_identity()?, key_file, config)
}

async fn shut_down(daemon: &Daemon, request: control::Request, reply: Reply<()>) {
    send_reply(reply, Ok(()));
    daemon.bus.flush_replies().await;
    if let Err(error) = call_initd(request).await {
        log::error!("{error:#}");
    }
}

/// Returns the changed keys that concern `node` and that only `image-build` applies.
fn list_image_changes(old: &Config, new: &Config, node: &Name) -> Vec<String> {
    let get_role = |config: &Config| config.find_node(node.as_str()).map(|entry| entry.role);
    let list_services = |config: &Config| {
        let mut services = config.services.clone();
        services.retain(|service| service.runs_on(node));
        services.iter_mut().for_each(|service| service.nodes.clear());
        services
    };
    let keys = [
        ("role", get_role(old).is_some_and(|role| Some(role) != get_role(new))),
        ("image", old.image != new.image),
        ("service", list_services(old) != list_services(new)),
    ];
    keys.into_iter().filter(|(_, is_changed)| *is_changed).map(|(key, _)| key.to_owned()).collect()
}
