//! Reconciliation with the mock NVML loaded into this process. A process can simulate only one machine, so one test
//! runs all cases in sequence.

use std::fs;

use outboard_config::mig::Layout;
use outboard_mig::{Error, Gpu, LayoutError, Mode, Outcome, read_gpu, reconcile_layouts};
use outboard_nvml::{Nvml, load_library_from};
use outboard_test_support::get_artifact_path;

use crate::machine::SimulatedMachine;

#[derive(Clone, Copy)]
struct ProfileSize {
    name: &'static str,
    compute_slices: usize,
    memory_slices: usize,
}

const H100_PROFILES: [ProfileSize; 7] = [
    ProfileSize { name: "1g.10gb", compute_slices: 1, memory_slices: 1 },
    ProfileSize { name: "1g.10gb+me", compute_slices: 1, memory_slices: 1 },
    ProfileSize { name: "1g.20gb", compute_slices: 1, memory_slices: 2 },
    ProfileSize { name: "2g.20gb", compute_slices: 2, memory_slices: 2 },
    ProfileSize { name: "3g.40gb", compute_slices: 3, memory_slices: 4 },
    ProfileSize { name: "4g.40gb", compute_slices: 4, memory_slices: 4 },
    ProfileSize { name: "7g.80gb", compute_slices: 7, memory_slices: 8 },
];

struct Fixture {
    nvml: Nvml,
    machine: SimulatedMachine,
}

#[test]
fn layouts_are_reconciled() {
    let machine = SimulatedMachine::new("layouts");
    // SAFETY: the other tests read the environment only through the standard library, which locks it.
    unsafe {
        std::env::set_var("OUTBOARD_SIM_MACHINE", &machine.name);
        std::env::set_var("OUTBOARD_SIM_GPUS", "2");
    }
    load_library_from(get_artifact_path("build/sim/libnvidia-ml.so.1").as_os_str()).unwrap();
    let fixture = Fixture { nvml: Nvml::open().unwrap(), machine };
    fixture.check_invalid_layouts();
    fixture.check_all_layout_transitions();
    fixture.check_lease_defers_change();
    fixture.check_preexisting_instances();
    assert_eq!(fixture.machine.read_mig_state(1), None, "no layout applies to GPU 1");
}

fn create_layout(gpus: &[u16], instances: &[&str]) -> Layout {
    Layout { gpus: Some(gpus.into()), instances: instances.iter().map(|name| name.parse().unwrap()).collect() }
}

/// Returns every multiset of `profiles` that uses at most `max_slices` compute slices.
fn list_combinations(profiles: &[ProfileSize], max_slices: usize) -> Vec<Vec<ProfileSize>> {
    let [first, remaining @ ..] = profiles else { return vec![Vec::new()] };
    let combine = |count| {
        let suffixes = list_combinations(remaining, max_slices - count * first.compute_slices);
        suffixes.into_iter().map(move |suffix| [vec![*first; count], suffix].concat())
    };
    (0..=max_slices / first.compute_slices).flat_map(combine).collect()
}

impl Fixture {
    /// Reconciles GPU 0.
    fn apply_layout(&self, instances: &[&str], leased_uuids: &[String]) -> Outcome {
        reconcile_layouts(&self.nvml, &[create_layout(&[0], instances)], leased_uuids).unwrap().remove(0).1
    }

    fn read_gpu(&self, index: u32) -> Gpu {
        read_gpu(&self.nvml, index).unwrap()
    }

    fn list_profiles(&self) -> Vec<String> {
        let mut profiles: Vec<_> = self.read_gpu(0).devices().filter_map(|device| device.profile.clone()).collect();
        profiles.sort();
        profiles
    }

    fn check_invalid_layouts(&self) {
        let Outcome::Failed(error) = self.apply_layout(&["1g.5gb"], &[]) else {
            panic!("an A100 profile was accepted")
        };
        assert!(error.to_string().starts_with("the GPU has no profile 1g.5gb; use 1g.10gb, 2g.20gb"), "{error}");
        assert_eq!(self.read_gpu(0).mode, Mode::Disabled);

        let outcomes = reconcile_layouts(&self.nvml, &[create_layout(&[2, 0], &["7g.80gb"])], &[]).unwrap();
        assert!(matches!(outcomes[..], [(0, Outcome::Changed), (2, Outcome::Failed(Error::NoGpu))]), "{outcomes:?}");
    }

    /// The oracle counts slices and ignores placements: only three profiles can use the eighth memory slice.
    fn check_all_layout_transitions(&self) {
        for combination in list_combinations(&H100_PROFILES, 7) {
            let names: Vec<_> = combination.iter().map(|profile| profile.name).collect();
            let can_use_last_slice = names.iter().any(|name| ["1g.20gb", "3g.40gb", "7g.80gb"].contains(name));
            let memory_slices: usize = combination.iter().map(|profile| profile.memory_slices).sum();
            let media_count = names.iter().filter(|name| name.ends_with("+me")).count();
            let previous_state = self.machine.read_mig_state(0);
            let outcome = self.apply_layout(&names, &[]);
            if memory_slices <= 7 + usize::from(can_use_last_slice) && media_count <= 1 {
                assert!(matches!(outcome, Outcome::Changed), "{names:?}: {outcome:?}");
                assert_eq!(self.list_profiles(), names);
                let reversed: Vec<_> = names.iter().copied().rev().collect();
                assert!(matches!(self.apply_layout(&reversed, &[]), Outcome::Unchanged), "{names:?}");
            } else {
                let is_rejected = matches!(outcome, Outcome::Failed(Error::Layout(LayoutError::DoesNotFit)));
                assert!(is_rejected, "{names:?}: {outcome:?}");
                assert_eq!(self.machine.read_mig_state(0), previous_state);
            }
        }
    }

    fn check_lease_defers_change(&self) {
        for (from, to) in [(&[][..], &["7g.80gb"][..]), (&["3g.40gb", "1g.10gb"], &["3g.40gb"]), (&["7g.80gb"], &[])] {
            self.apply_layout(from, &[]);
            let previous_state = self.machine.read_mig_state(0);
            let leased_uuid = self.read_gpu(0).devices().last().unwrap().uuid.clone();
            assert!(matches!(self.apply_layout(to, &[leased_uuid]), Outcome::Leased));
            assert_eq!(self.machine.read_mig_state(0), previous_state);
            assert!(matches!(self.apply_layout(to, &[self.read_gpu(1).physical_device.uuid]), Outcome::Changed));
        }
    }

    fn check_preexisting_instances(&self) {
        // A 3g.40gb in its second placement, with a full-size compute instance, with none, and with a single-slice one.
        for (state, is_usable) in [("5 9 4 2\n", true), ("5 9 4\n", false), ("5 9 4 0\n", false)] {
            fs::write(self.machine.directory().join("mig-0"), state).unwrap();
            assert_eq!(self.list_profiles().len(), usize::from(is_usable));
            assert_eq!(matches!(self.apply_layout(&["3g.40gb"], &[]), Outcome::Unchanged), is_usable);
            assert_eq!(self.list_profiles(), ["3g.40gb"]);
        }
        self.apply_layout(&["1g.20gb"], &[]);
        let state = self.machine.read_mig_state(0).unwrap();
        assert_eq!(state, "1 15 0 7\n", "the compute instance must have all 26 multiprocessors");
    }
}
