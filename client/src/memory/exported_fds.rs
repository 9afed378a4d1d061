//! Proxies for the file descriptors through which processes share device memory.
//!
//! The driver's descriptor stays on the server, stored under a random key. The application gets a socket that holds the
//! key and can be passed on like any other descriptor. When its last copy is closed, the key is revoked.

use std::{
    io::{self, Write},
    os::{
        fd::{OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    sync::Arc,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    socket::{MsgFlags, recv},
};
use outboard_calls::types::BrokerKey;
use parking_lot::Mutex;

/// The client's end of a socket that was given to the application.
struct ExportedFd {
    socket: UnixStream,
    key: BrokerKey,
}

#[derive(Default)]
pub struct ExportedFds {
    /// Watches the client's ends. It is created with its thread on first use.
    epoll: Mutex<Option<Arc<Epoll>>>,
}

impl ExportedFds {
    /// Returns a socket that holds `key`. The first call's `revoke_key` receives each key whose socket has been closed.
    pub fn create_proxy(
        &self,
        key: BrokerKey,
        revoke_key: impl Fn(&BrokerKey) + Send + 'static,
    ) -> io::Result<OwnedFd> {
        let mut epoll = self.epoll.lock();
        let epoll = match &mut *epoll {
            Some(epoll) => epoll,
            None => epoll.insert(start_watcher(revoke_key)?),
        };
        let (mut socket, proxy) = UnixStream::pair()?;
        socket.write_all(&key)?;
        let exported = Box::leak(Box::new(ExportedFd { socket, key }));
        epoll.add(&exported.socket, EpollEvent::new(EpollFlags::EPOLLONESHOT, std::ptr::from_ref(exported) as u64))?;
        Ok(proxy.into())
    }
}

/// Returns the key in a socket from [`ExportedFds::create_proxy`], without consuming it.
pub fn peek_key(proxy: RawFd) -> Option<BrokerKey> {
    let mut key = BrokerKey::default();
    (recv(proxy, &mut key, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) == Ok(key.len())).then_some(key)
}

fn start_watcher(revoke_key: impl Fn(&BrokerKey) + Send + 'static) -> io::Result<Arc<Epoll>> {
    let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
    let watched = epoll.clone();
    outboard_link::spawn_thread("outboard-fds", move || {
        let mut events = [EpollEvent::empty()];
        loop {
            if watched.wait(&mut events, EpollTimeout::NONE) == Ok(1) {
                // SAFETY: `create_proxy` leaked this box, and `EPOLLONESHOT` reports it once.
                revoke_key(&unsafe { Box::from_raw(events[0].data() as *mut ExportedFd) }.key);
            }
        }
    })?;
    Ok(epoll)
}

#[cfg(test)]
mod tests {
    use std::{os::fd::AsRawFd, sync::mpsc};

    use super::*;

    #[test]
    fn key_is_revoked_when_the_last_duplicate_closes() {
        let (exported, (sender, revoked)) = (ExportedFds::default(), mpsc::channel());
        let proxy = exported.create_proxy([7; 32], move |key| sender.send(*key).unwrap()).unwrap();
        let duplicate = proxy.try_clone().unwrap();
        drop(proxy);
        assert_eq!(peek_key(duplicate.as_raw_fd()), Some([7; 32]));
        assert!(revoked.try_recv().is_err());
        drop(duplicate);
        assert_eq!(revoked.recv(), Ok([7; 32]));
    }
}
