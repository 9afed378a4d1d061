//! Starts the daemon's tasks, and dispatches events.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use outboard_appliance::notify;
use outboard_config::MachineIds;
use outboard_replication::merge_peer_states;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::reconcile::reconcile;
use super::requests::{handle_fabric_request, handle_node_request};
use super::state::Daemon;
use crate::bus::{Bus, RequestSenders};
use crate::event::{Event, EventSender};
use crate::status::{Subsystem, read_initial_status};
use crate::upgrades;

/// How often the loop pings `initd`'s watchdog and polls the services.
const TICK_INTERVAL: Duration = Duration::from_secs(2);
/// Coalesces a burst of link events, and keeps a failing change that causes events from spinning.
const LINK_DEBOUNCE_DELAY: Duration = Duration::from_millis(50);

pub async fn run() -> Result<Infallible> {
    let (event_sender, mut events) = mpsc::unbounded_channel();
    let (node, mut node_requests) = mpsc::channel(16);
    let (fabric, mut fabric_requests) = mpsc::channel(16);
    let (upgrade, upgrade_requests) = mpsc::channel(4);
    let (credentials, credentials_receiver) = watch::channel(None);
    // This starts first, because connecting to the bus reads every property.
    std::thread::spawn(move || upgrades::serve_requests(upgrade_requests, credentials_receiver));
    let bus = Bus::connect(read_initial_status(), RequestSenders { node, fabric, upgrade }).await?;
    notify::report_ready()?;
    let mut daemon = Daemon::start(bus, EventSender(event_sender), credentials)?;
    let mut tick = interval(TICK_INTERVAL);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        reconcile(&mut daemon).await?;
        let trial_deadline = daemon.configs.trial_deadline().map(Instant::from_std);
        tokio::select! {
            _ = tick.tick() => notify::ping_watchdog()?,
            () = daemon.network.changed() => {
                sleep(LINK_DEBOUNCE_DELAY).await;
                daemon.next_network_check = Instant::now();
            }
            Some(event) = events.recv() => handle_event(&mut daemon, event),
            Some(request) = node_requests.recv() => handle_node_request(&mut daemon, request).await?,
            Some(request) = fabric_requests.recv() => handle_fabric_request(&daemon, request),
            () = sleep_until(trial_deadline.unwrap_or_else(Instant::now)), if trial_deadline.is_some() => {}
            () = daemon.bus.connection.closed() => bail!("the connection to the system bus closed"),
        }
    }
}

fn handle_event(daemon: &mut Daemon, event: Event) {
    match event {
        Event::DevicesReady => {
            // noded sets the host name itself, so it does not identify the machine.
            let machine = daemon.machine.insert(MachineIds { hostname: None, ..MachineIds::read_local() }).clone();
            daemon.mark_config_changed();
            // Enrollment may use the TPM, whose driver is loaded only now.
            if let Some(server) = daemon.enrollment_server.take() {
                let events = daemon.events.clone();
                std::thread::spawn(move || server.enroll(&machine, &events));
            }
        }
        Event::EnrollmentPending(name, code) => daemon.pending_enrollment = Some((name, code)),
        Event::Enrolled(identity) => daemon.set_identity(*identity),
        Event::FabricErrors(errors) => daemon.problems.set(Subsystem::Fabric, errors),
        Event::GpusChanged(gpus) => daemon.gpus = gpus,
        Event::SubsystemResult(subsystem, result) => drop(daemon.problems.record_result(subsystem, result)),
        Event::PeerStates(states, reply) => {
            let identity = daemon.identity.as_ref();
            let _ = reply.send(identity.and_then(|identity| merge_peer_states(&mut daemon.configs, identity, &states)));
        }
    }
}
