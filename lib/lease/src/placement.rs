//! Chooses the devices for a request. Clients plan across servers, and each server plans its own part again.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use outboard_protocol::lease::{DeviceRequest, Gpu, ServerStatus};

#[derive(Clone, Copy)]
pub struct CandidateServer<'a> {
    /// A lower value means a faster link.
    pub distance: u8,
    pub gpus: &'a [Gpu],
}

/// The index of a server, and the index of a device on that server.
pub type DeviceIndex = (usize, usize);

/// How much a lease on a device restricts later requests, in ascending order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FragmentationCost {
    PartlyUsedGpu,
    MigInstance,
    FreeGpu,
}

/// Returns a device for each of `requests`, or `None` if they do not all fit.
///
/// The goals, in order of priority: spread shares over GPUs (with `pack`, keep them together), use fast links, use few
/// servers, keep whole GPUs free, and leave the least free memory on the chosen GPUs.
pub fn plan_placement(servers: &[CandidateServer], requests: &[DeviceRequest], pack: bool) -> Option<Vec<DeviceIndex>> {
    select_best_plan(servers, requests, pack, true)
}

/// Like [`plan_placement`], for swappable shares. They must be on one server, and oversubscribe its GPUs as little as
/// possible.
pub fn plan_swappable_placement(
    servers: &[CandidateServer],
    requests: &[DeviceRequest],
    pack: bool,
) -> Option<Vec<DeviceIndex>> {
    [1, 2, 3, 4, 8, u64::MAX].into_iter().find_map(|max_ratio| {
        let convert_gpus =
            |server: &CandidateServer| server.gpus.iter().map(|gpu| gpu.to_swappable(max_ratio)).collect();
        let gpus: Vec<Vec<_>> = servers.iter().map(convert_gpus).collect();
        let servers: Vec<_> =
            servers.iter().zip(&gpus).map(|(server, gpus)| CandidateServer { gpus, ..*server }).collect();
        select_best_plan(&servers, requests, pack, false)
    })
}

fn select_best_plan(
    servers: &[CandidateServer],
    requests: &[DeviceRequest],
    pack: bool,
    may_span_servers: bool,
) -> Option<Vec<DeviceIndex>> {
    let single_servers = (0..servers.len()).map(|index| index..index + 1);
    let server_ranges =
        single_servers.chain((may_span_servers && servers.len() > 1 && requests.len() > 1).then_some(0..servers.len()));
    // Shares of different sizes may fit with only one of the two strategies.
    let plans = server_ranges
        .flat_map(|range| [pack, !pack].map(|pack| assign_devices(servers, range.clone(), requests, pack)));
    plans.flatten().min_by_key(|plan| {
        let used_devices: BTreeSet<DeviceIndex> = plan.iter().copied().collect();
        let used_servers: BTreeSet<usize> = plan.iter().map(|&(server_index, _)| server_index).collect();
        let used_gpus = || used_devices.iter().map(|&index| get_gpu(servers, index));
        (
            if pack { used_devices.len() } else { requests.len() - used_devices.len() },
            used_servers.iter().map(|&index| servers[index].distance).max(),
            used_servers.len(),
            used_gpus().map(|gpu| get_fragmentation_cost(gpu) as usize).sum::<usize>(),
            used_gpus().map(Gpu::free_bytes).sum::<u64>(),
            used_servers.iter().map(|&index| count_free_gpus(&servers[index])).sum::<usize>(),
        )
    })
}

/// Whether `requests` fit on the devices of `statuses`, after `adjust` has been applied to each.
pub(crate) fn can_fit<'a>(
    statuses: impl IntoIterator<Item = &'a ServerStatus>,
    requests: &[DeviceRequest],
    adjust: fn(Gpu) -> Gpu,
) -> bool {
    let gpus: Vec<Vec<_>> =
        statuses.into_iter().map(|status| status.gpus.iter().cloned().map(adjust).collect()).collect();
    let servers: Vec<_> = gpus.iter().map(|gpus| CandidateServer { distance: 0, gpus }).collect();
    plan_placement(&servers, requests, true).is_some()
}

fn get_gpu<'a>(servers: &[CandidateServer<'a>], (server_index, gpu_index): DeviceIndex) -> &'a Gpu {
    &servers[server_index].gpus[gpu_index]
}

fn get_fragmentation_cost(gpu: &Gpu) -> FragmentationCost {
    match gpu.mig {
        Some(_) => FragmentationCost::MigInstance,
        None if gpu.is_free() => FragmentationCost::FreeGpu,
        None => FragmentationCost::PartlyUsedGpu,
    }
}

fn count_free_gpus(server: &CandidateServer) -> usize {
    server.gpus.iter().filter(|gpu| gpu.is_free()).count()
}

fn can_satisfy(gpu: &Gpu, free_bytes: u64, request: &DeviceRequest) -> bool {
    request.accepts(gpu) && request.resolve_on(gpu).1 <= free_bytes
}

/// Greedily assigns each request, largest first, to the best device on the servers in `server_range`.
fn assign_devices(
    servers: &[CandidateServer],
    server_range: Range<usize>,
    requests: &[DeviceRequest],
    pack: bool,
) -> Option<Vec<DeviceIndex>> {
    let device_indices = server_range.flat_map(|server| (0..servers[server].gpus.len()).map(move |gpu| (server, gpu)));
    let mut capacities: Vec<(DeviceIndex, u64)> =
        device_indices.map(|index| (index, get_gpu(servers, index).free_bytes())).collect();
    let free_gpu_counts: Vec<usize> = servers.iter().map(count_free_gpus).collect();
    let mut request_order: Vec<usize> = (0..requests.len()).collect();
    request_order.sort_by_key(|&index| match requests[index] {
        DeviceRequest::Share { memory } => Reverse(memory),
        _ => Reverse(u64::MAX),
    });
    let mut plan: Vec<Option<DeviceIndex>> = vec![None; requests.len()];
    for request_index in request_order {
        let request = &requests[request_index];
        let candidates = capacities
            .iter_mut()
            .filter(|(index, free_bytes)| can_satisfy(get_gpu(servers, *index), *free_bytes, request));
        let (index, free_bytes) = candidates.min_by_key(|(index, free_bytes)| {
            let (gpu, server_index) = (get_gpu(servers, *index), index.0);
            let is_in_plan = *free_bytes < gpu.free_bytes();
            let adds_server = !plan.iter().flatten().any(|&(planned_server, _)| planned_server == server_index);
            let free_gpu_count = if *request == DeviceRequest::Whole { free_gpu_counts[server_index] } else { 0 };
            let (distance, cost) = (servers[server_index].distance, get_fragmentation_cost(gpu));
            (is_in_plan != pack, distance, adds_server, Reverse(free_gpu_count), cost, *free_bytes)
        })?;
        *free_bytes -= request.resolve_on(get_gpu(servers, *index)).1;
        plan[request_index] = Some(*index);
    }
    plan.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use DeviceRequest::Whole;

    use super::*;

    fn create_gpus(leased_bytes: &[u64]) -> Vec<Gpu> {
        leased_bytes.iter().map(|&leased| Gpu { memory: 80, leased, ..Gpu::default() }).collect()
    }

    fn request_share(memory: u64) -> DeviceRequest {
        DeviceRequest::Share { memory }
    }

    /// `servers` holds pairs of distance and GPUs.
    fn plan_on(servers: &[(u8, &[Gpu])], requests: &[DeviceRequest], pack: bool) -> Option<Vec<DeviceIndex>> {
        let servers: Vec<_> = servers.iter().map(|&(distance, gpus)| CandidateServer { distance, gpus }).collect();
        plan_placement(&servers, requests, pack)
    }

    #[test]
    fn share_uses_best_fit() {
        let (a, b) = (create_gpus(&[0, 30]), create_gpus(&[70, 50, 0]));
        assert_eq!(plan_on(&[(1, &a), (1, &b)], &[request_share(20)], false).unwrap(), [(1, 1)]);
        assert_eq!(plan_on(&[(1, &a), (1, &b)], &[request_share(40)], false).unwrap(), [(0, 1)]);
    }

    #[test]
    fn swappable_share_prefers_least_oversubscribed_gpu() {
        let plan_with = |excess_bytes: [u64; 2]| {
            let gpus = excess_bytes.map(|oversubscribed| Gpu {
                oversubscribed,
                swappable: 70,
                ..create_gpus(&[60]).remove(0)
            });
            plan_swappable_placement(&[CandidateServer { distance: 0, gpus: &gpus }], &[request_share(50)], false)
        };
        assert_eq!([[200, 40], [40, 200]].map(plan_with), [Some(vec![(0, 1)]), Some(vec![(0, 0)])]);
    }

    #[test]
    fn faster_link_is_preferred() {
        let (near, far) = (create_gpus(&[0]), create_gpus(&[50]));
        assert_eq!(plan_on(&[(2, &far), (0, &near)], &[request_share(20)], false).unwrap(), [(1, 0)]);
    }

    #[test]
    fn whole_gpus_use_fewest_servers() {
        let (one, two, three) = (create_gpus(&[0, 1]), create_gpus(&[0, 0]), create_gpus(&[0, 0, 0]));
        let servers: [(u8, &[Gpu]); 3] = [(1, &one), (1, &three), (1, &two)];
        let plan_servers = |count| {
            let plan = plan_on(&servers, &vec![Whole; count], false)?;
            Some(plan.into_iter().map(|(server_index, _)| server_index).collect::<Vec<_>>())
        };
        assert_eq!([1, 2, 5, 7].map(plan_servers), [Some(vec![0]), Some(vec![2, 2]), Some(vec![1, 1, 1, 2, 2]), None]);
    }

    #[test]
    fn shares_are_spread_unless_packed() {
        let (requests, one, two) = ([request_share(20), request_share(20)], create_gpus(&[0]), create_gpus(&[0, 0]));
        assert_eq!(plan_on(&[(0, &two)], &requests, false).unwrap(), [(0, 0), (0, 1)]);
        assert_eq!(plan_on(&[(0, &two)], &requests, true).unwrap(), [(0, 0), (0, 0)]);
        assert_eq!(plan_on(&[(0, &one)], &requests, false).unwrap(), [(0, 0), (0, 0)]);
    }

    #[test]
    fn mig_instance_serves_one_request() {
        let create_instance = |profile: &str, memory| Gpu { memory, mig: Some(profile.into()), ..Gpu::default() };
        let gpus = [create_gpus(&[0]).remove(0), create_instance("3g.40gb", 40), create_instance("1g.10gb", 10)];
        let plan_packed = |requests: &[DeviceRequest]| plan_on(&[(0, &gpus)], requests, true);
        let instance = DeviceRequest::Mig { profile: "3g.40gb".into() };
        assert_eq!(plan_packed(&[instance, request_share(5)]).unwrap(), [(0, 1), (0, 2)]);
        assert_eq!(plan_packed(&[Whole, request_share(5), request_share(5), request_share(5)]), None);
        assert_eq!(plan_packed(&[Whole, Whole]), None);
    }

    fn generate_cluster(rng: &mut fastrand::Rng) -> [[Gpu; 2]; 3] {
        let mut generate_gpu = || Gpu {
            memory: 80,
            leased: [0, 0, 30, 60, 80][rng.usize(..5)],
            unleased: [0, 0, 7][rng.usize(..3)],
            unavailable_reason: (rng.u8(..8) == 0).then(String::new),
            ..Gpu::default()
        };
        std::array::from_fn(|_| [generate_gpu(), generate_gpu()])
    }

    #[test]
    fn equal_shares_are_placed_whenever_they_fit() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let cluster = generate_cluster(&mut rng);
            let servers: Vec<_> = cluster.iter().map(|gpus| (rng.u8(..3), &gpus[..])).collect();
            let (share_count, share_bytes) = (rng.usize(1..7), rng.u64(1..90));
            let capacity: u64 = cluster.iter().flatten().map(|gpu| gpu.free_bytes() / share_bytes).sum();
            let plan = plan_on(&servers, &vec![request_share(share_bytes); share_count], rng.bool());
            assert_eq!(plan.is_some(), capacity >= share_count as u64);
        }
    }

    #[test]
    fn plan_never_overcommits() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let cluster = generate_cluster(&mut rng);
            let servers: Vec<_> = cluster.iter().map(|gpus| (rng.u8(..3), &gpus[..])).collect();
            let requests: Vec<_> =
                (0..rng.usize(1..7)).map(|_| if rng.bool() { request_share(rng.u64(1..50)) } else { Whole }).collect();
            let mut free_bytes = cluster.clone().map(|gpus| gpus.map(|gpu| gpu.free_bytes()));
            let plan = plan_on(&servers, &requests, rng.bool()).unwrap_or_default();
            for (request, (server, gpu)) in requests.iter().zip(plan) {
                let (_, reserved_bytes) = request.resolve_on(&cluster[server][gpu]);
                free_bytes[server][gpu] = free_bytes[server][gpu].checked_sub(reserved_bytes).expect("overcommitted");
            }
        }
    }
}
