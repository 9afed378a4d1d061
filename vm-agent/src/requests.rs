//! Handlers for the methods of `org.outboard.Vm1`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use outboard_dbus::Reply;
use outboard_dbus::vm::Request;
use outboard_dbus::zbus::fdo;
use outboard_identity::Identity;
use outboard_kit::MAX_USER_DATA;

use crate::agent::Agent;
use crate::monitor::DesiredPowerState;
use crate::store::ImageUpload;
use crate::util::run_blocking;
use crate::volumes::check_identity;

pub async fn send_reply<T>(reply: Reply<T>, work: impl Future<Output = Result<T>>) {
    // Sending fails only if the caller has disconnected.
    let _ = reply.send(work.await.map_err(|error| fdo::Error::Failed(format!("{error:#}"))));
}

pub async fn handle_request(agent: Arc<Agent>, request: Request) {
    agent.catch_up_with_config().await;
    match request {
        Request::Provision { vm, identity, user_data, reply } => {
            send_reply(reply, provision_vm(&agent, &vm, identity, user_data)).await;
        }
        Request::GetStatus { vm, reply } => send_reply(reply, async { Ok(agent.get_supervisor(&vm)?.status()) }).await,
        Request::Start { vm, reply } => {
            send_reply(reply, async { agent.get_supervisor(&vm)?.set_power_state(DesiredPowerState::Running).await })
                .await
        }
        Request::Restart { vm, reply } => send_reply(reply, async { agent.get_supervisor(&vm)?.restart().await }).await,
        Request::Stop { vm, force, reply } => {
            let desired = if force { DesiredPowerState::ForceOff } else { DesiredPowerState::ShutDown };
            send_reply(reply, async { agent.get_supervisor(&vm)?.set_power_state(desired).await }).await;
        }
        Request::ReadConsole { vm, from, reply } => {
            send_reply(reply, async { Ok(agent.get_supervisor(&vm)?.console.read(from).await) }).await;
        }
        Request::WriteConsole { vm, bytes, reply } => {
            send_reply(reply, async { agent.get_supervisor(&vm)?.console.write(&bytes).await }).await;
        }
        Request::BeginImage { name, size, reply } => {
            let begin = async {
                let (name, images) = (name.parse()?, agent.host.open_store().await?.images());
                agent.uploads.insert(run_blocking(move || ImageUpload::begin(images, name, size)).await?)
            };
            send_reply(reply, begin).await;
        }
        Request::WriteImage { upload, bytes, reply } => {
            send_reply(reply, run_blocking(move || agent.uploads.update(upload, |upload| upload.append(&bytes)))).await;
        }
        Request::FinishImage { upload, reply } => {
            let finish = async {
                let upload = agent.uploads.remove(upload)?;
                run_blocking(move || upload.commit()).await
            };
            send_reply(reply, finish).await;
            agent.wake_all();
        }
    }
}

async fn provision_vm(agent: &Agent, vm: &str, identity: String, user_data: Vec<u8>) -> Result<()> {
    let supervisor = agent.get_supervisor(vm)?;
    ensure!(user_data.len() <= MAX_USER_DATA, "the user data is larger than the limit of {MAX_USER_DATA} bytes");
    if !identity.is_empty() {
        check_identity(&supervisor.name, &Identity::from_pem(&identity)?)?;
    }
    let (config, directory) = (agent.host.config(), agent.host.open_store().await?.locate_vm(&supervisor.name)?);
    let entry = config.require_vm(vm)?.clone();
    run_blocking(move || {
        directory.claim_if_unowned(&entry).and_then(|()| directory.write_secrets(&identity, &user_data))
    })
    .await?;
    supervisor.wake();
    Ok(())
}
