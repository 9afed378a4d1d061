//! Receives the assignment and the client's links, from the daemon that started the worker and from its successors.

use std::{
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, ensure};
use outboard_link::{Handoff, LinkError, receive_descriptors};
use outboard_protocol::{MessageHeader, accounting, daemon::Assignment};

use super::{fd_broker::FdBrokerClient, tenant::Tenant};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct DaemonSockets {
    /// Receives the client's links.
    link_socket: OwnedFd,
    /// Accepts connections from restarted daemons. `None` on a private server.
    listener: Option<OwnedFd>,
}

impl DaemonSockets {
    /// Blocks until the daemon sends an assignment on `control_socket`.
    pub fn wait_for_tenant(control_socket: &OwnedFd) -> anyhow::Result<(Self, Tenant)> {
        let (sockets, assignment, page_files) = Self::receive_assignment(control_socket)?;
        Ok((sockets, Tenant::new(assignment, page_files)?))
    }

    pub fn receive_link(&self) -> Result<Handoff, LinkError> {
        Handoff::receive(self.link_socket.as_fd())
    }

    /// Passes each replacement link to `on_link`, and reconnects whenever the daemon restarts. `on_restart` runs after
    /// the new, zeroed accounting pages are mapped. Returns only if the daemon exits and there is no listener.
    pub fn serve(mut self, tenant: &Tenant, broker: &FdBrokerClient, on_link: impl Fn(Handoff), on_restart: impl Fn()) {
        loop {
            let result = match (self.receive_link(), &self.listener) {
                (Err(LinkError::Closed), None) => return broker.disconnect(),
                (Err(LinkError::Closed), Some(listener)) => Self::accept_daemon(listener, tenant)
                    .map(|(control_socket, link_socket)| {
                        on_restart();
                        broker.reconnect(control_socket);
                        self.link_socket = link_socket;
                    })
                    .context("cannot reconnect to the restarted daemon"),
                (handoff, _) => handoff.map(&on_link).context("cannot receive the client's new link"),
            };
            if let Err(error) = result {
                log::warn!("{error:#}");
                std::thread::sleep(RETRY_INTERVAL);
            }
        }
    }

    /// Accepts a restarted daemon and maps its accounting pages. Returns its control socket and its link socket.
    fn accept_daemon(listener: &OwnedFd, tenant: &Tenant) -> anyhow::Result<(OwnedFd, OwnedFd)> {
        let control_socket = nix::sys::socket::accept(listener)?;
        let (sockets, assignment, page_files) = Self::receive_assignment(&control_socket)?;
        ensure!(
            assignment.page_version == accounting::VERSION,
            "the daemon's accounting page has version {}, expected {}; restart the program",
            assignment.page_version,
            accounting::VERSION
        );
        tenant.accounts.iter().zip(&page_files).try_for_each(|(account, file)| account.page.replace(file))?;
        if let Some(swap) = &tenant.accounts[0].swap {
            swap.replace_page(page_files.get(tenant.accounts.len()))?;
        }
        Ok((control_socket, sockets.link_socket))
    }

    fn receive_assignment(control_socket: &OwnedFd) -> anyhow::Result<(Self, Assignment, Vec<OwnedFd>)> {
        let mut packet = [0; 4096];
        let (length, mut fds) = receive_descriptors(control_socket.as_fd(), &mut packet)?;
        // The header is skipped: `page_version` alone decides whether a newer daemon is compatible.
        let body = packet[..length].get(size_of::<MessageHeader>()..).unwrap_or_default();
        let assignment: Assignment = outboard_protocol::decode(body)?;
        let page_count = assignment.devices.len() + usize::from(assignment.is_swappable);
        let mut sockets = fds.split_off(page_count.min(fds.len())).into_iter();
        let link_socket = sockets.next().context("the assignment has no link socket")?;
        Ok((Self { link_socket, listener: sockets.next() }, assignment, fds))
    }
}
