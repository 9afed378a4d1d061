//! Negotiates the link between a client and its worker.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;
use std::os::fd::OwnedFd;

use anyhow::{Context, bail};
use outboard_calls::Status;
use outboard_link::{Handoff, ivshmem};
use outboard_protocol::handshake::{MAX_EXTRA_SOCKETS, OpenResponse, TransportRequest};
use outboard_protocol::{LinkKind, Refusal, Secret};
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::session::{CLIENT_TIMEOUT, KeyedSocket, Session};
use crate::gpus::RouteSelector;
use crate::refusal::{refuse, refuse_not_permitted};

/// Each request costs the server some work, and a client has no reason to repeat one.
const MAX_TRANSPORT_REQUESTS: usize = 4;

#[derive(Default)]
pub struct LinkNegotiator {
    /// The extra sockets that have joined each pending negotiation, keyed by its token.
    joined_sockets: Mutex<HashMap<Secret, Vec<KeyedSocket>>>,
}

impl LinkNegotiator {
    /// Adds the socket of `session` to the pending negotiation with `token`.
    pub async fn join_socket(&self, session: &mut Session, token: &Secret) -> anyhow::Result<()> {
        let socket = session.export_socket()?;
        let response = match self.joined_sockets.lock().get_mut(token) {
            Some(sockets) if sockets.len() < MAX_EXTRA_SOCKETS => {
                sockets.push(socket);
                Ok(())
            }
            _ => Err(refuse_not_permitted("no pending connection with this token accepts more sockets")),
        };
        session.send_or_reject(response).await
    }

    /// Sends `token` to the client, and answers its transport requests until it chooses a link. The response to that
    /// last request is left to the caller.
    pub async fn negotiate_link(
        &self,
        session: &mut Session,
        token: Secret,
        selector: RouteSelector,
    ) -> anyhow::Result<(LinkKind, Handoff)> {
        // Every local process can see the socket's name, so the token is what authenticates a connection to it.
        let name = format!("outboard-{:032x}", u128::from_le_bytes(Secret::random().as_bytes().as_chunks().0[0]));
        let shm_listener = UnixListener::bind(format!("\0{name}"))?;
        self.joined_sockets.lock().insert(token, Vec::new());
        scopeguard::defer! { self.joined_sockets.lock().remove(&token); }
        session.send_or_reject(Ok(OpenResponse::new(token, name.clone()))).await?;

        let (mut slice, mut route) = (None, None);
        for _ in 0..MAX_TRANSPORT_REQUESTS {
            let link = match session.receive_message().await? {
                TransportRequest::Ivshmem => {
                    let find_slice = move || ivshmem::find_slice(ivshmem::HOST_DIRECTORY.as_ref(), &token);
                    let result = spawn_blocking(find_slice).await?;
                    session.send_response(&result.as_ref().map(drop).map_err(refuse_unsupported)).await?;
                    slice = result.ok();
                    continue;
                }
                TransportRequest::Rdma(client_ports) => {
                    let (local_address, selector) = (session.local_address()?, selector.clone());
                    let result = spawn_blocking(move || selector.choose_route(&client_ports, local_address)).await?;
                    session.send_response(&result.as_ref().map_err(refuse_unsupported)).await?;
                    route = result.ok();
                    continue;
                }
                TransportRequest::Start(link) => link,
            };
            let take_sockets = || {
                let extra_sockets = self.joined_sockets.lock().remove(&token).unwrap_or_default();
                anyhow::Ok([session.export_socket()?].into_iter().chain(extra_sockets))
            };
            let handoff = match (link, slice, route) {
                (LinkKind::Shm, ..) => {
                    let socket = timeout(CLIENT_TIMEOUT, accept_with_token(&shm_listener, token)).await.ok();
                    Handoff::Shm(socket.with_context(|| {
                        format!("the client did not connect to shm socket {name} within {CLIENT_TIMEOUT:?}")
                    })??)
                }
                (LinkKind::Ivshmem, Some(slice), _) => {
                    Handoff::Ivshmem(slice, take_sockets()?.map(|(socket, _)| socket).collect())
                }
                (LinkKind::Rdma, _, Some(route)) => Handoff::Rdma(take_sockets()?.collect(), Box::new(route)),
                (LinkKind::Tcp, ..) => Handoff::Tcp(take_sockets()?.collect()),
                _ => return session.reject(refuse_unsupported(format!("the {link} link was not negotiated"))).await,
            };
            return Ok((link, handoff));
        }
        bail!("the client chose no link in {MAX_TRANSPORT_REQUESTS} requests")
    }
}

fn refuse_unsupported(cause: impl Display) -> Refusal {
    refuse(Status::NOT_SUPPORTED, cause.to_string())
}

/// Returns the first connection that has sent `token`. The client sends the token before it chooses the link, so the
/// read need not wait.
async fn accept_with_token(listener: &UnixListener, token: Secret) -> anyhow::Result<OwnedFd> {
    loop {
        let mut socket = listener.accept().await?.0.into_std()?;
        let mut received = [0; size_of::<Secret>()];
        if socket.read_exact(&mut received).is_ok() && Secret::from(received) == token {
            return Ok(socket.into());
        }
    }
}
