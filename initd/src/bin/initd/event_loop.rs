//! The main loop, which passes events to the [`Supervisor`] until it has stopped every service.

use std::{
    fs,
    mem::ManuallyDrop,
    sync::mpsc::{self, Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::sys::{
    reboot::{RebootMode, set_cad_enabled},
    signal::{SigSet, Signal},
};
use outboard_appliance::{control::Request, paths, services};

use crate::{
    early::{self, Initrd},
    event::Event,
    mounts, power,
    processes::{self, SystemProcesses},
    sockets,
    supervisor::{BootStatus, Supervisor},
    threads::spawn_thread,
    trial, verity,
    watchdog::Watchdog,
    wipe,
};

/// Much shorter than any hardware watchdog's timeout.
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// `signals` must be blocked in every thread.
pub fn run(signals: SigSet, initrd: Initrd) -> Result<RebootMode> {
    let (sender, events) = mpsc::channel();
    watch_signals(signals, sender.clone())?;
    sockets::listen(&sender)?;
    trial::enforce_timeout(sender.clone())?;
    let button_sender = sender.clone();
    spawn_thread("power-button", move || power::watch_power_button(&button_sender))?;

    let services = services::decode(&fs::read(paths::SERVICES).context(early::CORRUPT_ROOT_MESSAGE)?)?;
    let mut supervisor = Supervisor::new(services, SystemProcesses::prepare()?);
    // Held open to the end, since the kernel reports the closing of an armed watchdog as a fault.
    let mut watchdog = ManuallyDrop::new(Watchdog::default());
    let mut next_ping = Instant::now();
    let mut initrd = Some(initrd);
    let (mut halt_mode, mut should_wipe) = (None, false);
    loop {
        let now = Instant::now();
        processes::reap_children()
            .for_each(|(pid, exit_description)| supervisor.handle_exit(pid, exit_description, now));
        if halt_mode.is_some() {
            supervisor.stop_all();
        }
        supervisor.advance(now);
        match (halt_mode, supervisor.boot_status()) {
            (Some(mode), _) if supervisor.is_idle() => {
                return if should_wipe { wipe::wipe_boot_disk(&mut watchdog).map(|()| mode) } else { Ok(mode) };
            }
            (None, BootStatus::Failed(service)) => bail!("essential service {service} failed to start"),
            (None, BootStatus::Done) => {
                initrd.take().map_or(Ok(()), |initrd| start_deferred_tasks(initrd, sender.clone()))?
            }
            _ => {}
        }
        if now >= next_ping {
            watchdog.ping();
            next_ping = now + PING_INTERVAL;
        }

        let wake_time = supervisor.next_deadline().map_or(next_ping, |deadline| deadline.min(next_ping));
        match events.recv_timeout(wake_time.saturating_duration_since(Instant::now())) {
            Ok(Event::ChildExited) | Err(_) => {}
            Ok(Event::Notification(pid, notification, acknowledgement)) => {
                supervisor.handle_notification(pid, notification, Instant::now());
                let _ = acknowledgement.send(());
            }
            Ok(Event::Request(request, reply)) => {
                should_wipe |= matches!(request, Request::Wipe { .. });
                let result = handle_request(request, &mut supervisor, &mut halt_mode);
                let _ = reply.send(result.map(|()| supervisor.list_services()));
            }
            Ok(Event::Halt(mode)) => halt_mode = halt_mode.or(Some(mode)),
            Ok(Event::Fatal(error)) => return Err(error),
        }
    }
}

fn handle_request(
    request: Request,
    supervisor: &mut Supervisor<SystemProcesses>,
    halt_mode: &mut Option<RebootMode>,
) -> Result<(), String> {
    match request {
        Request::Status => {}
        Request::Configured { node } => supervisor.configure(node, Instant::now()),
        Request::Restart { service } => supervisor.restart(&service, Instant::now())?,
        Request::Reboot | Request::Wipe { power_off: false } => {
            *halt_mode = halt_mode.or(Some(RebootMode::RB_AUTOBOOT))
        }
        Request::PowerOff | Request::Wipe { power_off: true } => {
            *halt_mode = halt_mode.or(Some(RebootMode::RB_POWER_OFF))
        }
    }
    Ok(())
}

/// Starts the work that can wait until the node is reachable.
fn start_deferred_tasks(initrd: Initrd, events: Sender<Event>) -> Result<()> {
    spawn_thread("firmware", mounts::mount_efi_variables)?;
    spawn_thread("after-boot", move || {
        match verity::verify_all_blocks() {
            Ok(()) => log::info!("root image verified"),
            Err(error) => events.send(Event::Fatal(error.context(early::CORRUPT_ROOT_MESSAGE)))?,
        }
        initrd.discard()
    })
}

fn watch_signals(signals: SigSet, events: Sender<Event>) -> Result<()> {
    // Ctrl-Alt-Del then sends SIGINT rather than resetting the machine at once.
    set_cad_enabled(false)?;
    spawn_thread("signals", move || {
        let event = |signal| match signal {
            Signal::SIGINT => Event::Halt(RebootMode::RB_AUTOBOOT),
            _ => Event::ChildExited,
        };
        while events.send(event(signals.wait()?)).is_ok() {}
        Ok(())
    })
}
