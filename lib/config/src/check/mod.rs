//! Validation rules that a single value's type cannot express: ranges, duplicates and references.
//!
//! Every rule runs in time linear in the size of the file.

mod checker;
mod fabric;
mod image;
mod mig;
mod network;
mod node;
mod tenant;
mod vm;

use self::checker::Checker;
pub(crate) use self::checker::{Finding, FindingKind};
use crate::revoked::is_fingerprint;
use crate::schema::Config;

/// Returns up to `max_findings` findings of each kind.
pub(crate) fn check_config(config: &Config, max_findings: usize) -> Vec<Finding> {
    let checker = &mut Checker::new(max_findings);
    checker.check_range("cluster.rollback_seconds", config.cluster.rollback_seconds, 5..=3600);
    if config.nodes.is_empty() {
        checker.report_missing("node", "the cluster has no nodes; add a [[node]] table with a name and a role");
    }
    for (index, node) in config.nodes.iter().enumerate() {
        let path = format!("node.{index}");
        node::validate_node(checker, &path, node);
        network::validate_links(checker, &path, node);
        mig::validate_layouts(checker, &path, node);
    }
    vm::validate_vms(checker, config);
    tenant::validate_tenants(checker, config);
    fabric::validate_fabric(checker, config);
    image::validate_image(checker, &config.image);
    image::validate_services(checker, config);
    for (index, _) in config.revoked.iter().enumerate().filter(|(_, revoked)| !is_fingerprint(&revoked.key)) {
        let message = "not a fingerprint; write its 64 hexadecimal digits, or use `outboard key revoke`";
        checker.report(&format!("revoked.{index}.key"), message);
    }
    checker.take_findings()
}
