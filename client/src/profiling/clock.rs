//! Converts timestamps between two clocks that differ in origin and rate.

/// Readings of a source and a target clock at one moment.
#[derive(Clone, Copy)]
pub struct ClockSample {
    source: u64,
    target: u64,
}

impl ClockSample {
    /// Reads the source between two readings of the target, and keeps the tightest of several attempts.
    pub fn measure<E>(read_source: impl Fn() -> Result<u64, E>, read_target: impl Fn() -> u64) -> Result<Self, E> {
        // On busy cores, several consecutive attempts can be preempted. An error of a millisecond would move a kernel
        // out of the profiled interval, and PyTorch would discard it.
        const ATTEMPT_COUNT: usize = 16;
        let mut best = (u64::MAX, Self { source: 0, target: 0 });
        for _ in 0..ATTEMPT_COUNT {
            let (before, source, after) = (read_target(), read_source()?, read_target());
            let uncertainty = after.saturating_sub(before);
            if uncertainty < best.0 {
                best = (uncertainty, Self { source, target: before + uncertainty / 2 });
            }
        }
        Ok(best.1)
    }

    /// Converts the source's `timestamp` along the line through this sample and `later`.
    pub fn interpolate(self, later: Self, timestamp: u64) -> u64 {
        let subtract = |left: u64, right: u64| i128::from(left) - i128::from(right);
        let scaled = subtract(timestamp, self.source) * subtract(later.target, self.target);
        let offset = scaled.checked_div(subtract(later.source, self.source)).unwrap_or(0);
        (i128::from(self.target) + offset).try_into().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, convert::Infallible};

    use super::*;

    #[test]
    fn conversion_follows_origin_and_rate() {
        let epoch = 1_800_000_000_000_000_000;
        let [first, later] =
            [(epoch, 500), (epoch + 1000, 3500)].map(|(source, target)| ClockSample { source, target });
        let timestamps = [epoch - 100, epoch + 10, epoch + 2000];
        assert_eq!(timestamps.map(|timestamp| first.interpolate(later, timestamp)), [200, 530, 6500]);
    }

    #[test]
    fn tightest_reading_is_kept() {
        let (time, delays) = (Cell::new(0), Cell::new([90, 10, 50, 70]));
        let read_source = || {
            let [delay, second, third, fourth] = delays.get();
            delays.set([second, third, fourth, 100]);
            Ok::<_, Infallible>(time.replace(time.get() + delay))
        };
        let Ok(sample) = ClockSample::measure(read_source, || time.get());
        assert_eq!((sample.source, sample.target), (90, 95));
    }
}
