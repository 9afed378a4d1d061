//! The rules for MIG layouts that apply to every GPU model.

use super::checker::Checker;
use crate::mig::{MAX_SLICES, Profile};
use crate::schema::Node;

pub(super) fn validate_layouts(checker: &mut Checker, node_path: &str, node: &Node) {
    for (index, layout) in node.mig.iter().enumerate() {
        let path = format!("{node_path}.mig.{index}");
        if !node.role.serves_gpus() {
            checker.report(&path, "this node serves no GPUs; set its role to \"gpu-server\" or \"both\"");
        }
        let slice_count: u32 = layout.instances.iter().map(Profile::slice_count).sum();
        if slice_count > MAX_SLICES {
            let message =
                format!("the instances need {slice_count} compute slices, and no GPU has over {MAX_SLICES}; use fewer");
            checker.report(&format!("{path}.instances"), message);
        }
        match layout.gpus.as_deref() {
            None if node.mig.len() > 1 => {
                checker.report_missing(&path, "this layout is for every GPU, and the node has another; add `gpus`");
            }
            Some([]) => checker.report_missing(&format!("{path}.gpus"), "empty; list GPUs, or remove the key for all"),
            gpus => gpus.into_iter().flatten().for_each(|gpu| {
                checker.check_unique(&format!("{path}.gpus"), format!("a layout for GPU {gpu} of node {}", node.name));
            }),
        }
    }
}
