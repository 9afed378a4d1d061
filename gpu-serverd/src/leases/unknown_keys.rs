//! Applies revocations to the workers that release 0.1.0 started, whose records name a tenant but no key.
//!
//! Such a worker is killed once a key is revoked that may be its client's. That excludes the keys of other holders, and
//! those that were already revoked when the worker started.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use outboard_common::fs::{MODE_PRIVATE, write_atomic};
use outboard_config::{Config, format_revoked_keys, read_revoked_keys};

use crate::credentials::CredentialValidator;
use crate::pool::RunningWorkers;

/// It exists while such workers do, so that a restart does not add the keys that were revoked since the upgrade.
const FILE_NAME: &str = "revoked-before-upgrade.txt";

#[derive(Default)]
pub struct UnknownKeyPolicy {
    earlier_keys: BTreeSet<String>,
}

/// Returns the name in the `holder` that `outboard key revoke` wrote for `key`, such as `ada (tenant)`.
fn find_holder_name<'a>(config: &'a Config, key: &str) -> Option<&'a str> {
    let revoked = config.revoked.iter().find(|revoked| revoked.key.eq_ignore_ascii_case(key))?;
    let (name, role) = revoked.holder.as_ref()?.strip_suffix(')')?.split_once(" (")?;
    (role == "VM" || role.parse::<outboard_identity::Role>().is_ok()).then_some(name)
}

impl UnknownKeyPolicy {
    pub fn load(state_directory: &Path, workers: &RunningWorkers, validator: &CredentialValidator) -> Self {
        let (path, mut workers) = (state_directory.join(FILE_NAME), workers.list_workers());
        workers.retain(|worker| worker.record.client.credentials.is_unknown());
        if workers.is_empty() {
            let _ = fs::remove_file(&path);
            return Self::default();
        }
        if path.exists() {
            return Self { earlier_keys: read_revoked_keys(&path) };
        }
        // Release 0.1.0 did not record when a key was revoked. That was before a worker started if the file is older.
        let file = validator.config.current();
        let changed_at = file.path.metadata().map_or(u64::MAX, |metadata| metadata.ctime().cast_unsigned());
        workers.retain(|worker| worker.record.process.get_start_time() <= changed_at);
        let mut earlier_keys = validator.revocations.to_set();
        earlier_keys.retain(|key| {
            workers.iter().all(|worker| find_holder_name(&file.config, key) != Some(worker.record.tenant()))
        });
        if let Err(error) = write_atomic(&path, format_revoked_keys(&earlier_keys), MODE_PRIVATE) {
            log::warn!("{error}");
        }
        Self { earlier_keys }
    }

    /// Returns a revoked key that a client of `tenant` may have used.
    pub fn find_revoked_key(&self, tenant: &str, validator: &CredentialValidator) -> Option<String> {
        let (config, keys) = (&validator.config.current().config, validator.revocations.to_set());
        keys.difference(&self.earlier_keys)
            .find(|key| find_holder_name(config, key).is_none_or(|name| name == tenant))
            .cloned()
    }
}
