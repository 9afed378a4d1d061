//! Passes file descriptors between the workers of one tenant.
//!
//! A request on a worker's control socket is a [`BrokerOp`] byte and a key, with a descriptor for an export or a store.
//! The response is one byte, 1 for success, with a descriptor for an import or a load.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use outboard_calls::types::BrokerKey;
use outboard_link::{LinkError, receive_descriptors, send_descriptors};
use outboard_protocol::daemon::BrokerOp;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::module_cache::ModuleCache;

/// Enough for 300 GiB in the 20 MiB segments that PyTorch shares.
const MAX_FDS_PER_TENANT: usize = 16_384;

/// The fingerprint of the exporter's lease key, if it has one, and the key that it chose.
type ExportKey = (Option<String>, BrokerKey);

#[derive(Default)]
pub struct FdBroker {
    /// Keyed by tenant.
    exports: Mutex<BTreeMap<String, BTreeMap<ExportKey, OwnedFd>>>,
    modules: Mutex<ModuleCache>,
}

impl FdBroker {
    /// Answers the requests of one worker until it exits. Workers share descriptors only if they have the same
    /// `lease_key`, because one tenant's lease keys may belong to different users.
    pub async fn serve_worker(self: Arc<Self>, tenant: String, lease_key: Option<String>, control: UnixStream) {
        let mut client = BrokerClient { broker: self, tenant, lease_key, exported_keys: BTreeSet::new() };
        let mut handle_request = || match client.handle_request(&control) {
            Err(LinkError::Io(error)) => Err(error),
            other => other.map_err(io::Error::other),
        };
        while control.async_io(Interest::READABLE, &mut handle_request).await.is_ok() {}
    }
}

/// The state of one worker. Dropping it revokes the worker's exports.
struct BrokerClient {
    broker: Arc<FdBroker>,
    tenant: String,
    lease_key: Option<String>,
    exported_keys: BTreeSet<ExportKey>,
}

impl BrokerClient {
    fn handle_request(&mut self, control: &UnixStream) -> Result<(), LinkError> {
        let mut packet = [0; 1 + size_of::<BrokerKey>()];
        let received_fd = receive_descriptors(control.as_fd(), &mut packet)?.1.pop();
        let [opcode, digest @ ..] = packet;
        let key = (self.lease_key.clone(), digest);
        let is_op = |op| opcode == op as u8;
        let (mut all_exports, mut modules) = (self.broker.exports.lock(), self.broker.modules.lock());
        let exports = all_exports.entry(self.tenant.clone()).or_default();
        let (succeeded, response_fd) = match received_fd {
            Some(fd) if is_op(BrokerOp::StoreImage) => (modules.insert_sealed(&self.tenant, digest, fd), None),
            Some(fd)
                if is_op(BrokerOp::ExportFd) && exports.len() < MAX_FDS_PER_TENANT && !exports.contains_key(&key) =>
            {
                exports.insert(key.clone(), fd);
                (self.exported_keys.insert(key), None)
            }
            _ if is_op(BrokerOp::RevokeFd) => (self.exported_keys.remove(&key) && exports.remove(&key).is_some(), None),
            _ if is_op(BrokerOp::ImportFd) => (exports.contains_key(&key), exports.get(&key)),
            _ if is_op(BrokerOp::LoadImage) => {
                let image = modules.find_image(&self.tenant, digest);
                (image.is_some(), image)
            }
            _ => (false, None),
        };
        send_descriptors(control.as_fd(), &[succeeded.into()], response_fd.map(AsRawFd::as_raw_fd).as_slice())
    }
}

impl Drop for BrokerClient {
    fn drop(&mut self) {
        let mut all_exports = self.broker.exports.lock();
        all_exports.entry(self.tenant.clone()).or_default().retain(|key, _| !self.exported_keys.contains(key));
        all_exports.retain(|_, exports| !exports.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
    use tokio::io::AsyncReadExt;

    use super::*;

    /// Returns the workers' ends of their control sockets. Each of `names` is `TENANT` or `TENANT/LEASE_KEY`.
    fn connect_workers<const N: usize>(names: [&str; N]) -> [UnixStream; N] {
        let broker = Arc::new(FdBroker::default());
        names.map(|name| {
            let (tenant, lease_key) =
                name.split_once('/').map_or((name, None), |(tenant, key)| (tenant, Some(key.into())));
            let ends = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_NONBLOCK).unwrap();
            let [daemon_end, worker_end] = <[_; 2]>::from(ends).map(|end| UnixStream::from_std(end.into()).unwrap());
            tokio::spawn(broker.clone().serve_worker(tenant.into(), lease_key, daemon_end));
            worker_end
        })
    }

    async fn send_request(worker: &mut UnixStream, op: BrokerOp) -> bool {
        let file = std::fs::File::open("/dev/null").unwrap();
        send_descriptors(worker.as_fd(), &[&[op as u8], &[7; 32][..]].concat(), &[file.as_raw_fd()]).unwrap();
        worker.read_u8().await.unwrap() == 1
    }

    #[tokio::test]
    async fn import_requires_same_tenant() {
        let [mut exporter, mut same_tenant, mut other_tenant] = connect_workers(["a", "a", "b"]);
        assert!(send_request(&mut exporter, BrokerOp::ExportFd).await);
        assert!(!send_request(&mut other_tenant, BrokerOp::ImportFd).await);
        assert!(send_request(&mut same_tenant, BrokerOp::ImportFd).await);
    }

    #[tokio::test]
    async fn import_requires_same_lease_key() {
        let [mut exporter, mut same_key, mut other_key] = connect_workers(["a/1", "a/1", "a/2"]);
        assert!(send_request(&mut exporter, BrokerOp::ExportFd).await);
        assert!(!send_request(&mut other_key, BrokerOp::ImportFd).await);
        assert!(send_request(&mut same_key, BrokerOp::ImportFd).await);
    }

    #[tokio::test]
    async fn only_exporter_can_revoke() {
        let [mut exporter, mut same_tenant] = connect_workers(["a", "a"]);
        assert!(send_request(&mut exporter, BrokerOp::ExportFd).await);
        assert!(!send_request(&mut same_tenant, BrokerOp::RevokeFd).await);
        assert!(send_request(&mut exporter, BrokerOp::RevokeFd).await);
        assert!(!send_request(&mut same_tenant, BrokerOp::ImportFd).await);
    }
}
