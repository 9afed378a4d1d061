//! The main loop: follows the cluster file, publishes the VMs' statuses and dispatches D-Bus calls.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::Either;
use outboard_appliance::notify;
use outboard_config::{ClusterFileWatcher, Name, Strictness};
use outboard_dbus::zbus::connection::Builder;
use outboard_dbus::zbus::fdo;
use outboard_dbus::zbus::object_server::SignalEmitter;
use outboard_dbus::{ROOT_PATH, serve_parent_introspection, vm, vm_storage};
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};

use crate::agent::Agent;
use crate::guest::Guest;
use crate::host::{Host, HostConfig};
use crate::{maintenance, requests, storage_requests};

const CONFIG_POLL_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_QUEUE_LENGTH: usize = 16;

pub async fn run(config_path: &Path, node_name: Name) -> Result<()> {
    let watcher = ClusterFileWatcher::open(config_path, Strictness::Lenient)?;
    let mut file = watcher.current();
    let (status_sender, machines) = watch::channel(Vec::new());
    let (request_sender, mut request_receiver) = mpsc::channel(REQUEST_QUEUE_LENGTH);
    let interface = vm::Vm { machines, requests: request_sender };
    let (storage_sender, mut storage_receiver) = mpsc::channel(REQUEST_QUEUE_LENGTH);
    let config = HostConfig::new(&file, &node_name)?;
    let builder = Builder::system().serve_at(vm::PATH, interface.clone()).serve_at(ROOT_PATH, fdo::ObjectManager);
    let builder = builder.serve_at(vm::PATH, vm_storage::VmStorage { requests: storage_sender });
    let bus = builder.name(vm::NAME).build().await.context("cannot connect to the system bus")?;
    serve_parent_introspection(&bus, &[vm::PATH]).await?;
    let host = Arc::new(Host::new(config, bus, file.keys().node_path(&node_name)));
    let agent = Arc::new(Agent::new(host.clone()));
    let emitter = SignalEmitter::new(&host.bus, vm::PATH)?;
    agent.update_supervisors(Guest::list_all().into_iter().map(|guest| guest.name).collect());
    tokio::spawn(maintenance::record_configs(host.clone()));
    let space_agent = agent.clone();
    std::thread::spawn(move || maintenance::manage_space(&space_agent));
    notify::report_ready()?;

    let mut tick = interval(CONFIG_POLL_INTERVAL);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let statuses = agent.list_statuses();
        if *status_sender.borrow() != statuses {
            status_sender.send_replace(statuses);
            interface.machines_changed(&emitter).await?;
        }
        let request = tokio::select! {
            biased;
            () = host.status_changed.notified() => continue,
            () = host.bus.closed() => bail!("the system bus has disconnected"),
            _ = tick.tick() => None,
            request = request_receiver.recv() => request.map(Either::Left),
            request = storage_receiver.recv() => request.map(Either::Right),
        };
        // Also checked before each request, which may immediately follow the config that adds its VM.
        if watcher.refresh(&mut file) {
            host.set_config(host.config().with_file(&file));
            agent.wake_all();
        }
        agent.update_supervisors(Vec::new());
        match request {
            Some(Either::Left(request)) => drop(tokio::spawn(requests::handle_request(agent.clone(), request))),
            Some(Either::Right(request)) => {
                drop(tokio::spawn(storage_requests::handle_request(agent.clone(), request)))
            }
            None => {}
        }
    }
}
