//! The GPU memory that a device must keep for its swappable shares.
//!
//! Each share's fixed memory stays on the device. Beyond that, the largest holder must fit at its full size. Then any
//! holder can always run once the others are swapped out.

#[derive(Clone, Copy, Default)]
pub struct ShareSize {
    pub bytes: u64,
    /// At least the share's reserve.
    pub fixed_bytes: u64,
}

impl ShareSize {
    /// The memory that the share keeps while it is swapped out.
    pub fn compute_swapped_size(self) -> u64 {
        self.fixed_bytes.min(self.bytes)
    }
}

#[derive(Clone, Copy, Default)]
pub struct DeviceDemand {
    /// The sum of all shares.
    pub total_bytes: u64,
    fixed_bytes: u64,
    max_movable_bytes: u64,
}

impl DeviceDemand {
    /// Adds the shares that one holder has on the device.
    pub fn add_holder(&mut self, shares: impl Iterator<Item = ShareSize>) {
        let mut movable_bytes = 0;
        for share in shares {
            self.total_bytes += share.bytes;
            self.fixed_bytes += share.compute_swapped_size();
            movable_bytes += share.bytes - share.compute_swapped_size();
        }
        self.max_movable_bytes = self.max_movable_bytes.max(movable_bytes);
    }

    pub fn compute_required_bytes(self) -> u64 {
        self.fixed_bytes + self.max_movable_bytes
    }

    /// Returns the largest share that can be added, if it keeps `reserve_bytes` and the shares may use `capacity` bytes.
    pub fn compute_max_share(self, capacity: u64, reserve_bytes: u64) -> u64 {
        match capacity.saturating_sub(self.compute_required_bytes()) {
            spare_bytes if spare_bytes < reserve_bytes || spare_bytes == 0 => spare_bytes,
            _ => capacity - self.fixed_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_share_just_fits() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let (mut demand, capacity) = (DeviceDemand::default(), rng.u64(1..80 << 30));
            let with_share = |mut demand: DeviceDemand, bytes| {
                demand.add_holder([ShareSize { bytes, fixed_bytes: 1 << 30 }].into_iter());
                demand
            };
            while let max_bytes @ 1.. = demand.compute_max_share(capacity, 1 << 30) {
                assert!(with_share(demand, max_bytes).compute_required_bytes() <= capacity);
                assert!(with_share(demand, max_bytes + 1).compute_required_bytes() > capacity);
                demand = with_share(demand, rng.u64(1..=max_bytes));
            }
        }
    }
}
