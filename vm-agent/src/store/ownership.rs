//! Decides whether a disk still belongs to the `[[vm]]` entry that has its name.
//!
//! Each disk carries a record of the entry that it belongs to. A disk whose entry was removed, or rewritten for another
//! owner, is *detached*, and no VM boots it until an admin attaches it again.

use outboard_config::vm::Vm;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Ownership {
    Attached {
        entry: EntrySummary,
        /// The number of the last config in which the host saw `entry`, if known.
        config_number: Option<u64>,
    },
    Detached,
}

/// The keys of an entry that indicate whose VM it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntrySummary {
    #[serde(default)]
    generation: u32,
    image: String,
    ssh_keys: Vec<String>,
    user_data: Option<String>,
}

impl EntrySummary {
    fn new(vm: &Vm) -> Self {
        // The comment that follows a key's type and data is not part of the key.
        let strip_comment = |key: &String| key.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
        Self {
            generation: vm.generation,
            image: vm.image.name.to_string(),
            ssh_keys: vm.ssh_keys.iter().map(strip_comment).collect(),
            user_data: vm.user_data.as_ref().map(|path| path.display().to_string()),
        }
    }

    /// Returns whether `new` describes another VM rather than an edit of this one. If the host has missed configs, one
    /// of them may have removed the VM, so less evidence is required.
    fn is_replaced_by(&self, new: &Self, has_missed_configs: bool) -> bool {
        let has_new_keys = self.ssh_keys != new.ssh_keys && !self.ssh_keys.iter().any(|key| new.ssh_keys.contains(key));
        let has_new_contents = self.image != new.image || self.user_data != new.user_data;
        self.generation != new.generation
            || if has_missed_configs { has_new_keys || has_new_contents } else { has_new_keys && has_new_contents }
    }
}

impl Ownership {
    pub fn attached_to(vm: &Vm, config_number: Option<u64>) -> Self {
        Self::Attached { entry: EntrySummary::new(vm), config_number }
    }

    /// Returns whether this record is newer than a config with `config_number`, which must then leave it unchanged.
    /// Config 0 is the file that a node boots with until it has caught up with its peers, as a netbooted one does.
    pub fn supersedes_config(&self, config_number: Option<u64>) -> bool {
        config_number == Some(0) && matches!(self, Self::Attached { config_number: Some(1..), .. })
    }

    /// Returns a disk's ownership under the config `config_number`, in which this host's entry with the disk's name is
    /// `vm`. `previous` is `None` for a disk that release 0.1.0 created.
    pub fn derive(previous: Option<&Self>, vm: Option<&Vm>, config_number: Option<u64>) -> Self {
        match (previous, vm) {
            (Some(Self::Detached), _) | (_, None) => Self::Detached,
            (None, Some(vm)) => Self::attached_to(vm, config_number),
            (Some(Self::Attached { entry, config_number: previous_number }), Some(vm)) => {
                let has_missed_configs =
                    previous_number.zip(config_number).is_some_and(|(old, new)| new < old || new - old > 1);
                if entry.is_replaced_by(&EntrySummary::new(vm), has_missed_configs) {
                    Self::Detached
                } else {
                    Self::attached_to(vm, config_number.or(*previous_number))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_vm;

    const ALICE: &str = "ssh_keys = ['ssh-ed25519 AAAA alice']";
    const BOB: &str = "ssh_keys = ['ssh-ed25519 BBBB bob']";

    /// Applies an entry with `keys`, as config `config_number`, to a disk that belonged to [`ALICE`] in config 1.
    fn is_detached_by(keys: &str, config_number: u64) -> bool {
        let previous = Ownership::attached_to(&parse_vm(ALICE), Some(1));
        Ownership::derive(Some(&previous), Some(&parse_vm(keys)), Some(config_number)) == Ownership::Detached
    }

    #[test]
    fn edited_entry_keeps_its_disk() {
        assert!(!is_detached_by(BOB, 2));
        assert!(!is_detached_by(&format!("{ALICE}\nimage = 'b'"), 2));
        assert!(!is_detached_by("ssh_keys = ['ssh-ed25519 AAAA laptop', 'ssh-ed25519 BBBB bob']\ncpus = 8", 9));
    }

    #[test]
    fn replaced_entry_loses_its_disk() {
        assert!(is_detached_by(&format!("{BOB}\nimage = 'b'"), 2));
        assert!(is_detached_by(&format!("{BOB}\nuser_data = 'bob.yaml'"), 2));
    }

    #[test]
    fn change_during_missed_configs_detaches() {
        assert!(is_detached_by(BOB, 3));
        assert!(is_detached_by(&format!("{ALICE}\nimage = 'b'"), 3));
    }
}
