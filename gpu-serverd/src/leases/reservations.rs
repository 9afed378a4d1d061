//! The GPU memory and swap that leases reserve.

use std::collections::BTreeMap;

use outboard_protocol::lease::{Gpu, Lease};

use crate::swap::{DeviceDemand, ShareSize};

/// The server's `gpu_swap` and `gpu_swap_reserve`.
#[derive(Clone, Copy, Default)]
pub struct SwapSettings {
    pub total_bytes: u64,
    pub reserve_bytes: u64,
}

/// A lease, and the bytes that it cannot swap out.
type Reservation<'a> = (&'a Lease, u64);

/// Returns the sum of the ordinary leases on `device`, and the demand of the swappable ones.
fn sum_reservations<'a>(reservations: impl Iterator<Item = &'a Reservation<'a>>, device: &str) -> (u64, DeviceDemand) {
    let (mut ordinary_bytes, mut holders, mut demand) = (0, BTreeMap::<_, Vec<_>>::new(), DeviceDemand::default());
    for &(lease, fixed_bytes) in reservations.filter(|(lease, _)| lease.device == device) {
        if lease.is_swappable {
            holders
                .entry((&lease.tenant, &lease.holder))
                .or_default()
                .push(ShareSize { bytes: lease.memory, fixed_bytes });
        } else {
            ordinary_bytes += lease.memory;
        }
    }
    holders.into_values().for_each(|shares| demand.add_holder(shares.into_iter()));
    (ordinary_bytes, demand)
}

fn sum_swap_bytes(reservations: &[Reservation]) -> u64 {
    reservations.iter().filter(|(lease, _)| lease.is_swappable).map(|(lease, _)| lease.memory).sum()
}

/// Programs without a lease cannot be swapped, and have no allowance, so a device that runs one is not oversubscribed.
fn compute_leased_bytes(gpu: &Gpu, (ordinary_bytes, demand): (u64, DeviceDemand)) -> u64 {
    ordinary_bytes + if gpu.unleased > 0 { demand.total_bytes } else { demand.compute_required_bytes() }
}

/// Returns `gpu` with the sizes that follow from `reservations`.
pub fn annotate_capacity(gpu: Gpu, reservations: &[Reservation], swap: SwapSettings) -> Gpu {
    let (ordinary_bytes, demand) = sum_reservations(reservations.iter(), &gpu.uuid);
    let leased = compute_leased_bytes(&gpu, (ordinary_bytes, demand));
    let vm_reservations = reservations.iter().filter(|(lease, _)| lease.host.is_some());
    let max_share = match gpu {
        Gpu { mig: Some(_), .. } | Gpu { unavailable_reason: Some(_), .. } => 0,
        Gpu { unleased: 0, memory, .. } => {
            demand.compute_max_share(memory.saturating_sub(ordinary_bytes), swap.reserve_bytes)
        }
        Gpu { unleased, memory, .. } => memory.saturating_sub(leased).saturating_sub(unleased),
    };
    Gpu {
        leased,
        vm_leased: compute_leased_bytes(&gpu, sum_reservations(vm_reservations, &gpu.uuid)),
        oversubscribed: ordinary_bytes + demand.total_bytes - leased,
        swappable: max_share.min(swap.total_bytes.saturating_sub(sum_swap_bytes(reservations))),
        ..gpu
    }
}

/// Whether the swappable `leases` of one holder fit beside `reservations`, both in swap and on their `gpus`.
pub fn fits_swap<'a>(
    leases: &'a [Lease],
    gpus: &[Gpu],
    mut reservations: Vec<Reservation<'a>>,
    swap: SwapSettings,
) -> bool {
    reservations.extend(leases.iter().map(|lease| (lease, swap.reserve_bytes)));
    let fits_gpu = |gpu: &Gpu| {
        leases.iter().all(|lease| lease.device != gpu.uuid)
            || compute_leased_bytes(gpu, sum_reservations(reservations.iter(), &gpu.uuid)) <= gpu.memory
    };
    leases.iter().all(Lease::is_share) && sum_swap_bytes(&reservations) <= swap.total_bytes && gpus.iter().all(fits_gpu)
}
