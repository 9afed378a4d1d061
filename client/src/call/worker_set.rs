//! The process's workers, and its devices numbered across them.

use std::sync::atomic::AtomicUsize;

use outboard_calls::{Status, VISIBLE_DEVICES, types::Device};
use outboard_link::AddressWindow;
use outboard_session::{CallStats, Connector, WorkerAssignment};

use crate::{
    error::CudaResult,
    state::{
        contexts::{ContextGeneration, ContextState},
        devices::DeviceMap,
        library_copies::LibraryCopyRegistry,
        process::ProcessState,
        thread::MAX_WORKERS,
    },
    worker::WorkerConnection,
};

pub struct WorkerSet {
    pub process: &'static ProcessState,
    pub connections: Box<[&'static WorkerConnection]>,
    pub devices: DeviceMap,
    /// `false` if there is one worker and the application numbers devices as that worker does, which is the usual case.
    pub needs_routing: bool,
    /// The leases are on several servers, even if this process uses only some of them.
    pub spans_servers: bool,
    pub library_copies: LibraryCopyRegistry,
    /// The size of the staging buffers in use by copies between workers.
    pub relay_bytes: AtomicUsize,
}

impl WorkerSet {
    /// Connects to every worker that serves a visible device.
    pub fn connect(
        process: &'static ProcessState,
        connector: &'static Connector,
        stats: &'static CallStats,
    ) -> CudaResult<Self> {
        let assignments = connector.worker_assignments()?;
        let visible = select_visible_devices(assignments)?;
        let is_used =
            |index: &usize| visible.as_ref().is_none_or(|devices| devices.iter().any(|device| device.0 == *index));
        let used: Vec<_> = (0..assignments.len()).filter(is_used).collect();
        let connections = connect_in_parallel(used.len(), |index, window| {
            WorkerConnection::connect(connector, stats, index, &assignments[used[index]], window)
        })?;
        let devices = match visible {
            Some(devices) => DeviceMap::new(devices.into_iter().map(|(assignment_index, local_ordinal)| {
                (used.partition_point(|&index| index < assignment_index), local_ordinal)
            })),
            None => DeviceMap::new((0..connections[0].device_count).map(|local_ordinal| (0, local_ordinal))),
        };
        Ok(Self {
            process,
            needs_routing: connections.len() > 1 || !devices.is_identity(connections[0].device_count),
            spans_servers: assignments.iter().any(|other| other.server() != assignments[0].server()),
            connections,
            devices,
            library_copies: LibraryCopyRegistry::default(),
            relay_bytes: 0.into(),
        })
    }

    /// Whether this process is a forked child of the one that connected, which cannot use the connections.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.connections[0].session.is_inherited()
    }

    pub fn get_by_device(&self, device: Device) -> CudaResult<&'static WorkerConnection> {
        Ok(self.connections[self.devices.get(device)?.worker_index])
    }

    /// Returns the worker whose address window contains a handle or address.
    #[inline]
    pub fn find_by_window(&self, handle_or_address: usize) -> Option<&'static WorkerConnection> {
        self.connections.iter().copied().find(|worker| worker.window.addresses().contains(&handle_or_address))
    }

    /// Returns the context of `generation`, unless it has been destroyed or reset since.
    pub fn find_live_context(&self, generation: ContextGeneration) -> Option<&'static ContextState> {
        let worker = self.find_by_window(generation.handle).unwrap_or(self.connections[0]);
        worker.contexts.get(generation.handle).filter(|context| context.generation() == generation)
    }

    /// Returns the worker that knows `address`, which may also be registered memory or lie outside every window.
    pub fn find_by_address(&self, address: usize) -> Option<&'static WorkerConnection> {
        self.find_by_window(address).or_else(|| {
            let mut workers = self.connections.iter().copied();
            workers.find(|worker| worker.regions.get(address).is_some() || worker.allocations.is_reserved(address))
        })
    }
}

/// Returns the assignment index and local ordinal of each leased device that the application sees, in its order.
/// `None` means that nothing is leased, and that the server selects the devices.
fn select_visible_devices(assignments: &[WorkerAssignment]) -> CudaResult<Option<Vec<(usize, Device)>>> {
    let leased = outboard_session::list_leased_devices(assignments);
    if leased.is_empty() {
        return Ok(None);
    }
    let locate = |index: usize| (leased[index].worker_index, leased[index].local_ordinal.into());
    let Ok(list) = std::env::var(VISIBLE_DEVICES) else { return Ok(Some((0..leased.len()).map(locate).collect())) };
    let uuids: Vec<_> = leased.iter().map(|device| device.uuid.as_str()).collect();
    let indices = outboard_calls::parse_visible_devices(&list, &uuids).map_err(|(status, message)| {
        outboard_session::start_logging();
        log::error!("{message}");
        status
    })?;
    Ok(Some(indices.into_iter().map(locate).collect()))
}

/// Calls `connect` with each worker index below `count` and that worker's address window.
fn connect_in_parallel<T: Send>(
    count: usize,
    connect: impl Fn(usize, AddressWindow) -> CudaResult<T> + Sync,
) -> CudaResult<Box<[T]>> {
    if count == 1 {
        return Ok([connect(0, AddressWindow::default())?].into());
    }
    let connect_by_index = |index: usize| {
        // Window 0 is used last, because its worker may allocate addresses outside it.
        let window = u8::try_from((index + 1) % MAX_WORKERS).ok().and_then(|window| window.try_into().ok());
        connect(index, window.ok_or(Status::UNKNOWN)?)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || connect_by_index(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or(Err(Status::UNKNOWN))).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_windows(count: usize) -> Vec<u8> {
        connect_in_parallel(count, |_, window| Ok(window.into())).unwrap().into()
    }

    #[test]
    fn single_worker_uses_window_zero() {
        assert_eq!(list_windows(1), [0]);
    }

    #[test]
    fn several_workers_use_window_zero_last() {
        assert_eq!(list_windows(3), [1, 2, 3]);
        assert_eq!(list_windows(MAX_WORKERS).last(), Some(&0));
    }

    #[test]
    fn one_failed_connection_fails_the_set() {
        let result = connect_in_parallel(3, |index, _| if index == 1 { Err(Status::NO_DEVICE) } else { Ok(()) });
        assert_eq!(result, Err(Status::NO_DEVICE));
    }
}
