//! Decides which addresses to dial, and when.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_config::Name;
use tokio::time::Instant;

const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A hint is dropped once its backoff exceeds this.
const MAX_HINT_BACKOFF: Duration = Duration::from_secs(1);
const MAX_HINTS: usize = 1024;
/// This limit applies to seeds and hints separately, so that a flood of forged hints cannot delay the seeds.
const MAX_CONCURRENT_DIALS: usize = 32;

/// A possible address of a node's gateway.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerAddress {
    /// `HOST:PORT`.
    pub address: String,
    /// The expected node, or `None` for any.
    pub node: Option<Name>,
}

struct DialState {
    is_seed: bool,
    /// The node that is expected at the address, or was last found there.
    node: Option<Name>,
    /// `None` while a dial is in progress.
    next_dial: Option<Instant>,
    backoff: Duration,
}

/// Seeds come from the cluster file, and are retried forever. Hints are unauthenticated, and are tried a few times.
#[derive(Default)]
pub(super) struct DialScheduler(BTreeMap<PeerAddress, DialState>);

impl DialScheduler {
    fn insert(&mut self, address: PeerAddress, is_seed: bool, first_dial: Instant) {
        let node = address.node.clone();
        let state = DialState { is_seed, node, next_dial: Some(first_dial), backoff: INITIAL_BACKOFF };
        self.0.entry(address).or_insert(state).is_seed |= is_seed;
    }

    pub fn set_seeds(&mut self, seeds: &[PeerAddress], first_dial: Instant) {
        self.0.retain(|address, state| !state.is_seed || seeds.contains(address));
        seeds.iter().for_each(|address| self.insert(address.clone(), true, first_dial));
    }

    pub fn add_hint(&mut self, address: PeerAddress, first_dial: Instant) {
        if self.0.values().filter(|state| !state.is_seed).count() < MAX_HINTS {
            self.insert(address, false, first_dial);
        }
    }

    /// Returns the addresses to dial now, and when the next one is due. A node that `is_connected` is not dialed.
    pub fn take_due(
        &mut self,
        now: Instant,
        is_connected: impl Fn(&Name) -> bool,
    ) -> (Vec<PeerAddress>, Option<Instant>) {
        let is_unneeded = |state: &DialState| state.node.as_ref().is_some_and(&is_connected);
        self.0.retain(|_, state| state.is_seed || !is_unneeded(state));
        let count_dials =
            |is_seed| self.0.values().filter(|state| state.is_seed == is_seed && state.next_dial.is_none()).count();
        let mut dial_counts = [count_dials(false), count_dials(true)];
        let (mut due_addresses, mut earliest) = (Vec::new(), None::<Instant>);
        for (address, state) in &mut self.0 {
            let Some(next_dial) = state.next_dial else { continue };
            let dial_count = &mut dial_counts[usize::from(state.is_seed)];
            if is_unneeded(state) {
                (state.next_dial, state.backoff) = (Some(now), INITIAL_BACKOFF);
            } else if next_dial > now {
                earliest = Some(earliest.map_or(next_dial, |earliest| earliest.min(next_dial)));
            } else if *dial_count < MAX_CONCURRENT_DIALS {
                (state.next_dial, *dial_count) = (None, *dial_count + 1);
                due_addresses.push(address.clone());
            }
        }
        (due_addresses, earliest)
    }

    /// Records the end of a dial to `address`. `node` is the node that answered, if any.
    pub fn record_result(&mut self, address: &PeerAddress, node: Option<&Name>, now: Instant) {
        let Some(state) = self.0.get_mut(address) else { return };
        if !state.is_seed && state.backoff > MAX_HINT_BACKOFF {
            self.0.remove(address);
            return;
        }
        state.node = node.cloned().or(state.node.take());
        (state.next_dial, state.backoff) = (Some(now + state.backoff), MAX_BACKOFF.min(state.backoff * 2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_address(name: &str, port: usize) -> PeerAddress {
        PeerAddress { address: format!("{name}:{port}"), node: name.parse().ok() }
    }

    #[test]
    fn hint_flood_does_not_delay_seed() {
        let (mut scheduler, mut now) = (DialScheduler::default(), Instant::now());
        (0..5 * MAX_HINTS).for_each(|port| scheduler.add_hint(create_address("forged", port), now));
        let seed = create_address("seed", 1);
        scheduler.set_seeds(std::slice::from_ref(&seed), now);
        assert_eq!(scheduler.0.len(), MAX_HINTS + 1);
        for _ in 0..200 {
            let (due, _) = scheduler.take_due(now, |_| false);
            assert!(due.contains(&seed) && due.len() <= MAX_CONCURRENT_DIALS + 1);
            assert_eq!(scheduler.take_due(now, |_| false).0, []);
            due.iter().for_each(|address| scheduler.record_result(address, None, now));
            now += MAX_BACKOFF;
        }
        assert_eq!(scheduler.0.keys().collect::<Vec<_>>(), [&seed]);
    }

    #[test]
    fn connected_node_is_not_dialed() {
        let (mut scheduler, now) = (DialScheduler::default(), Instant::now());
        scheduler.set_seeds(&[create_address("seed", 1)], now);
        assert_eq!(scheduler.take_due(now, |_| true), (Vec::new(), None));
    }
}
