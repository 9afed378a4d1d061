//! The `--days` option, and formatting expiry dates.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use outboard_identity::{Role, VALIDITY};

const SECONDS_PER_DAY: u64 = 24 * 3600;

#[derive(clap::Args, Default)]
pub struct ValidityArgs {
    /// The validity period, for any role but node [default: 3650]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=VALIDITY.as_secs() / SECONDS_PER_DAY))]
    pub days: Option<u64>,
}

impl ValidityArgs {
    pub fn compute_expiry(&self, role: Role) -> Result<SystemTime> {
        ensure!(
            role != Role::Node || self.days.is_none(),
            "a node checks its clock against the full validity period of its certificate; omit --days"
        );
        Ok(SystemTime::now() + self.days.map_or(VALIDITY, |days| Duration::from_secs(days * SECONDS_PER_DAY)))
    }
}

pub fn format_date(time: SystemTime) -> String {
    format!("{:.10}", jiff::Timestamp::try_from(time).unwrap_or_default().to_string())
}
