//! Random applies, revocations, stale files, reboots and partitions on five nodes.

use std::collections::BTreeSet;

use fastrand::Rng;
use outboard_dbus::node::Revision;
use outboard_identity::{Identity, Role};
use outboard_replication::apply::{choose_number, collect_proven_revocations};

use crate::fixture::*;

const STEP_COUNT: usize = 200;
/// Admin 0 is never revoked, and is the only one who revokes other admins.
const ADMIN_COUNT: usize = 4;

/// An index into [`Simulation::identities`], whose first [`ADMIN_COUNT`] entries are admins.
type KeyIndex = usize;

/// What the simulation knows about a revision, independently of the code under test.
struct IssuedRevision {
    revision: Revision,
    signer: KeyIndex,
    revoked: BTreeSet<KeyIndex>,
    is_committed: bool,
}

struct Simulation {
    rng: Rng,
    cluster: TestCluster,
    nodes: Vec<TestNode>,
    /// Each node's network partition. `None` is a node that is off.
    partitions: [Option<u8>; NODE_COUNT],
    identities: Vec<Identity>,
    issued: Vec<IssuedRevision>,
    /// The oracle: the revocations that each node has been told of by an admin that it still accepted.
    expected_revoked: [BTreeSet<KeyIndex>; NODE_COUNT],
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let cluster = TestCluster::new();
        Self {
            rng: Rng::with_seed(seed),
            nodes: (1..=NODE_COUNT).map(|number| cluster.flash_node(number)).collect(),
            partitions: [Some(0); NODE_COUNT],
            identities: (0..ADMIN_COUNT).map(|_| cluster.issue_identity(Role::Admin)).collect(),
            issued: Vec::new(),
            expected_revoked: Default::default(),
            cluster,
        }
    }

    fn run_random_step(&mut self) {
        let (node, admin) = (self.rng.usize(..NODE_COUNT), self.rng.usize(..ADMIN_COUNT));
        match self.rng.u8(..20) {
            0..4 => self.apply_new_text(admin, node, None),
            4..6 => {
                self.identities.push(self.cluster.issue_identity(Role::Tenant));
                self.apply_new_text(admin, node, Some(self.identities.len() - 1));
            }
            6 if admin > 0 && self.rng.u8(..3) == 0 => self.apply_new_text(0, node, Some(admin)),
            7..9 => self.apply_stale_text(admin, node),
            9..11 => self.nodes[node].reboot(),
            11..14 => self.partitions = [(); NODE_COUNT].map(|()| (self.rng.u8(..5) > 0).then(|| self.rng.u8(..2))),
            _ => {
                let peers = self.list_reachable(node);
                let peers = self.rng.choose_multiple(peers, 3);
                self.sync_node(node, &peers);
            }
        }
    }

    fn list_reachable(&self, from: usize) -> Vec<usize> {
        let partition = self.partitions[from];
        (0..NODE_COUNT).filter(|&node| partition.is_some() && self.partitions[node] == partition).collect()
    }

    /// Returns the nodes that `admin` can use from the partition of the node `near`.
    fn list_accessible(&self, admin: KeyIndex, near: usize) -> Vec<usize> {
        let mut nodes = self.list_reachable(near);
        nodes.retain(|&node| !self.nodes[node].is_revoked(&self.identities[admin]));
        nodes
    }

    /// Like `outboard config apply`, keeps the revocations that the accessible nodes can prove.
    fn apply_new_text(&mut self, admin: KeyIndex, near: usize, key_to_revoke: Option<KeyIndex>) {
        let states = self.list_accessible(admin, near).into_iter().map(|node| self.nodes[node].to_peer_state());
        let records: Vec<_> = states.flat_map(|state| state.revocation_records).map(|record| record.revision).collect();
        let proven = collect_proven_revocations(&records, &self.identities[admin]);
        let is_proven = |key: &KeyIndex| proven.contains(&get_fingerprint(&self.identities[*key]));
        let revoked: BTreeSet<_> = (0..self.identities.len()).filter(is_proven).chain(key_to_revoke).collect();
        let tables: String = revoked.iter().map(|&key| format_revocation(&self.identities[key])).collect();
        let text = build_text(&format!("text-{}", self.issued.len())) + &tables;
        // An operator who revokes an admin checks that the command succeeds.
        let may_fail = key_to_revoke.is_none_or(|key| key >= ADMIN_COUNT);
        self.apply_text(admin, near, &text, revoked, may_fail);
    }

    /// Applies an old file with no checks, as release 0.1.0 does.
    fn apply_stale_text(&mut self, admin: KeyIndex, near: usize) {
        if let Some(old) = self.rng.choice(&self.issued) {
            let (text, revoked) = (old.revision.text.clone(), old.revoked.clone());
            self.apply_text(admin, near, &text, revoked, true);
        }
    }

    fn apply_text(&mut self, admin: KeyIndex, near: usize, text: &str, revoked: BTreeSet<KeyIndex>, may_fail: bool) {
        let targets = self.list_accessible(admin, near);
        if revoked.contains(&admin) || targets.is_empty() {
            return;
        }
        let running: Vec<_> = targets.iter().map(|&node| self.nodes[node].store.to_active_config().revision).collect();
        let fingerprints = revoked.iter().map(|&key| get_fingerprint(&self.identities[key])).collect();
        let number = choose_number(text, &Vec::from_iter(&running), &self.identities[admin], &fingerprints);
        let revision = sign_revision(&self.identities[admin], number, text);
        let (is_timed_out, mut is_committed) = (may_fail && self.rng.u8(..8) == 0, false);
        for (index, _) in targets.into_iter().zip(running).filter(|(_, active)| active.number != number) {
            let node = &mut self.nodes[index];
            node.start_trial(&revision).unwrap();
            self.expected_revoked[index].extend(&revoked);
            if is_timed_out {
                node.expire_trial();
            } else if may_fail && self.rng.u8(..8) == 0 {
                node.reboot();
            } else {
                node.confirm(number).unwrap();
                is_committed = true;
            }
        }
        self.issued.push(IssuedRevision { revision, signer: admin, revoked, is_committed });
    }

    fn sync_node(&mut self, node: usize, peers: &[usize]) {
        let states: Vec<_> =
            peers.iter().filter(|&&peer| peer != node).map(|&peer| self.nodes[peer].to_peer_state()).collect();
        for state in &states {
            for revision in
                state.revocation_records.iter().map(|record| &record.revision).chain([&state.active.revision])
            {
                let issued = self.issued.iter().find(|issued| issued.revision == *revision);
                if let Some(issued) = issued.filter(|issued| !self.expected_revoked[node].contains(&issued.signer)) {
                    self.expected_revoked[node].extend(&issued.revoked);
                }
            }
        }
        self.nodes[node].sync_from(&states);
    }

    fn assert_revocations_hold(&self) {
        for (node, expected) in self.nodes.iter().zip(&self.expected_revoked) {
            let expected: BTreeSet<_> = expected.iter().map(|&key| get_fingerprint(&self.identities[key])).collect();
            assert_eq!(node.store.revoked_keys(), &expected);
        }
    }

    fn assert_converged(&self) {
        let texts: BTreeSet<_> = self.nodes.iter().map(|node| (node.store.number(), node.store.text())).collect();
        assert_eq!(texts.len(), 1, "{texts:#?}");
        // Nothing that the unrevoked admin committed is lost, except to a later revision.
        for issued in self.issued.iter().filter(|issued| issued.signer == 0 && issued.is_committed) {
            assert!(self.nodes[0].store.number() >= issued.revision.number);
            assert!(self.expected_revoked.iter().all(|revoked| revoked.is_superset(&issued.revoked)));
        }
    }
}

fn run_simulation(seed: u64) {
    println!("seed {seed}");
    let mut simulation = Simulation::new(seed);
    for _ in 0..STEP_COUNT {
        simulation.run_random_step();
        simulation.assert_revocations_hold();
    }
    for node in (0..NODE_COUNT).cycle().take(3 * NODE_COUNT) {
        simulation.sync_node(node, &Vec::from_iter(0..NODE_COUNT));
    }
    simulation.nodes.iter_mut().for_each(TestNode::reboot);
    simulation.assert_revocations_hold();
    simulation.assert_converged();
    assert!(simulation.issued.len() > 20 && !simulation.expected_revoked[0].is_empty());
}

/// `CONVERGENCE_SEEDS=N` runs more seeds.
#[test]
fn five_nodes_converge() {
    let seed_count = std::env::var("CONVERGENCE_SEEDS").map_or(3, |count| count.parse().unwrap());
    (0..seed_count).for_each(run_simulation);
}
