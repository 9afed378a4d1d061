//! The two sockets on which `initd` listens. Each has a thread, so that a stalled peer cannot stall supervision.

use std::{
    fs::{self, Permissions},
    io::IoSliceMut,
    os::{
        fd::AsRawFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixDatagram, UnixListener, UnixStream},
        },
    },
    sync::mpsc::{self, Sender, SyncSender},
};

use anyhow::{Context, Result};
use nix::{
    sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt::PassCred},
    unistd::Pid,
};
use outboard_appliance::{
    control::{self, Request},
    paths::{CONTROL_SOCKET, NOTIFY_SOCKET},
};

use crate::{event::Event, supervisor::Notification, threads::spawn_thread};

pub fn listen(events: &Sender<Event>) -> Result<()> {
    let control = UnixListener::bind(CONTROL_SOCKET).context(CONTROL_SOCKET)?;
    fs::set_permissions(CONTROL_SOCKET, Permissions::from_mode(0o600))?;
    let sender = events.clone();
    spawn_thread("control", move || {
        for stream in control.incoming().flatten() {
            if let Err(error) = serve_request(&stream, &sender) {
                log::warn!("a control request failed: {error:#}");
            }
        }
        Ok(())
    })?;

    // Services may drop privileges before they are ready, so anyone can write here. The kernel identifies each sender.
    let notify = UnixDatagram::bind(NOTIFY_SOCKET).context(NOTIFY_SOCKET)?;
    fs::set_permissions(NOTIFY_SOCKET, Permissions::from_mode(0o666))?;
    setsockopt(&notify, PassCred, &true)?;
    let sender = events.clone();
    spawn_thread("notify", move || {
        loop {
            if let Some((pid, text)) = receive_datagram(&notify) {
                for notification in parse_notifications(&text) {
                    // Waiting for each to be handled keeps a flood in the socket's bounded queue.
                    send_and_wait(&sender, |acknowledgement| Event::Notification(pid, notification, acknowledgement))?;
                }
            }
        }
    })
}

fn send_and_wait<T>(events: &Sender<Event>, event: impl FnOnce(SyncSender<T>) -> Event) -> Result<T> {
    let (sender, receiver) = mpsc::sync_channel(1);
    events.send(event(sender))?;
    Ok(receiver.recv()?)
}

fn serve_request(stream: &UnixStream, events: &Sender<Event>) -> Result<()> {
    let request: Request = control::read_message(stream)?;
    Ok(control::write_message(stream, &send_and_wait(events, |reply| Event::Request(request, reply))?)?)
}

fn receive_datagram(socket: &UnixDatagram) -> Option<(Pid, Vec<u8>)> {
    let mut text = vec![0; 4096];
    // The control buffer fits only the credentials, so the kernel closes any descriptors that a sender attaches.
    let mut control_buffer = nix::cmsg_space!(UnixCredentials);
    let mut buffers = [IoSliceMut::new(&mut text)];
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control_buffer), MsgFlags::empty()).ok()?;
    let ControlMessageOwned::ScmCredentials(sender) = message.cmsgs().ok()?.next()? else { return None };
    let length = message.bytes;
    text.truncate(length);
    Some((Pid::from_raw(sender.pid()), text))
}

fn parse_notifications(text: &[u8]) -> impl Iterator<Item = Notification> {
    text.split(|&byte| byte == b'\n').filter_map(|line| match line {
        b"READY=1" => Some(Notification::Ready),
        b"WATCHDOG=1" => Some(Notification::WatchdogPing),
        _ => None,
    })
}
