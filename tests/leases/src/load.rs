//! Generates concurrent lease requests, and checks the grants against a model that the clients maintain.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Barrier, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use outboard_identity::Role;
use outboard_lease::{AcquireOptions, DeviceRequest, Error, GrantedLease, Holder, Servers};

use crate::cluster::Cluster;

const GPU_BYTES: u64 = 80 << 30;

#[derive(Default)]
pub struct LoadResult {
    /// The latency of each granted request, in ascending order.
    pub grant_latencies: Vec<Duration>,
    pub refused_count: usize,
    /// The memory that is leased at the end, in units of one GPU.
    pub leased_gpus: f64,
    pub peak_leased_gpus: f64,
    /// The number of GPUs that have a lease at the end.
    pub used_gpu_count: usize,
}

type HolderLeases = (Holder, Vec<GrantedLease>);

#[derive(Default)]
struct Model {
    result: LoadResult,
    /// A lease is added after its grant and removed before its release, so these sums never exceed the true ones.
    leased_bytes_by_device: BTreeMap<String, u64>,
    /// The oldest comes first.
    holders: VecDeque<HolderLeases>,
}

/// 70% of the requests are for a share of 5 to 40 GiB, 20% for one whole GPU, and 10% for two to four.
fn generate_request(seed: usize) -> AcquireOptions {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let devices = match rng.u8(..10) {
        0..7 => vec![DeviceRequest::Share { memory: 5 << 30 << rng.u8(..4) }],
        7..9 => vec![DeviceRequest::Whole],
        _ => vec![DeviceRequest::Whole; rng.usize(2..=4)],
    };
    AcquireOptions { ttl: Duration::from_secs(3600), ..AcquireOptions::new(Holder::random(), devices) }
}

impl Model {
    fn count_leased_gpus(&self) -> f64 {
        self.leased_bytes_by_device.values().sum::<u64>() as f64 / GPU_BYTES as f64
    }

    fn record_grant(&mut self, options: AcquireOptions, leases: Vec<GrantedLease>, latency: Duration) {
        assert_eq!(leases.len(), options.devices.len(), "a request was granted partially");
        for GrantedLease { lease, .. } in &leases {
            let leased_bytes = self.leased_bytes_by_device.entry(lease.device.clone()).or_default();
            *leased_bytes += lease.memory;
            assert!(*leased_bytes <= GPU_BYTES, "{} is overcommitted", lease.device);
        }
        self.result.peak_leased_gpus = self.result.peak_leased_gpus.max(self.count_leased_gpus());
        self.result.grant_latencies.push(latency);
        self.holders.push_back((options.holder, leases));
    }

    /// Removes the oldest holder if more than `limit_bytes` are leased.
    fn evict_oldest(&mut self, limit_bytes: u64) -> Option<HolderLeases> {
        let is_over_limit = self.leased_bytes_by_device.values().sum::<u64>() > limit_bytes;
        let (holder, leases) = self.holders.pop_front_if(|_| is_over_limit)?;
        for GrantedLease { lease, .. } in &leases {
            *self.leased_bytes_by_device.get_mut(&lease.device).unwrap() -= lease.memory;
        }
        Some((holder, leases))
    }
}

fn release_holder(servers: &Servers, (holder, leases): HolderLeases) {
    assert_eq!(servers.filter_by_leases(&leases).release(&holder).unwrap(), leases.len());
}

/// Sends `request_count` requests from `thread_count` threads, and releases the oldest leases whenever more than
/// `limit_gpus` are leased. Panics if a GPU is overcommitted, or if the servers' leases differ from the model.
pub fn run_load(cluster: &Cluster, request_count: usize, thread_count: usize, limit_gpus: u64) -> LoadResult {
    let (servers, model) = (cluster.load_servers(Role::Tenant), Mutex::new(Model::default()));
    let (barrier, common_start) = (Barrier::new(thread_count), OnceLock::new());
    let run_client = |thread_index| {
        barrier.wait();
        // The first request is timed from the common start, so that its latency includes the wait for a processor.
        let mut start = *common_start.get_or_init(Instant::now);
        for options in (thread_index..request_count).step_by(thread_count).map(generate_request) {
            let (result, latency) = (servers.acquire(&options), start.elapsed());
            match result {
                Ok(leases) => model.lock().unwrap().record_grant(options, leases, latency),
                Err(Error::InsufficientCapacity { .. } | Error::QuotaExceeded(_)) => {
                    model.lock().unwrap().result.refused_count += 1
                }
                Err(error) => panic!("{error}"),
            }
            let evicted = std::iter::from_fn(|| model.lock().unwrap().evict_oldest(limit_gpus * GPU_BYTES));
            evicted.for_each(|holder| release_holder(&servers, holder));
            start = Instant::now();
        }
    };
    thread::scope(|scope| (0..thread_count).for_each(|index| drop(scope.spawn(move || run_client(index)))));

    let leased_gpus = model.lock().unwrap().count_leased_gpus();
    let Model { mut result, leased_bytes_by_device, holders } = model.into_inner().unwrap();
    let expected_ids: BTreeSet<_> =
        holders.iter().flat_map(|(_, leases)| leases).map(|granted| granted.lease.id.clone()).collect();
    let actual_ids = cluster.list_leases().into_iter().map(|(_, lease)| lease.id).collect();
    assert_eq!(expected_ids, actual_ids, "a lease was lost or leaked");
    holders.into_iter().for_each(|holder| release_holder(&servers, holder));
    assert_eq!(cluster.list_leases(), []);
    result.grant_latencies.sort();
    result.leased_gpus = leased_gpus;
    result.used_gpu_count = leased_bytes_by_device.values().filter(|&&bytes| bytes > 0).count();
    result
}
