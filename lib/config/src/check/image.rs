//! The rules for the image and the operator's services. Nodes read the same file, so paths need not exist.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, PathBuf};

use super::checker::Checker;
use crate::image::{Image, Service};
use crate::schema::Config;

const BUILT_IN_SERVICES: [&str; 7] = ["initd", "noded", "dbus", "gpu-serverd", "vm-agent", "vms", "fabric-manager"];

pub(super) fn validate_image(checker: &mut Checker, image: &Image) {
    if image.nvidia.as_ref().is_some_and(|driver| driver != "debian" && !driver.ends_with(".run")) {
        checker.report("image.nvidia", "not a driver; write \"debian\" or the path of a .run file");
    }
    if image.fabric_manager.is_some() && image.nvidia.is_none() {
        checker.report_missing("image.fabric_manager", "the Fabric Manager needs NVIDIA's driver; set image.nvidia");
    }
    if image.nvlsm.is_some() && image.fabric_manager.is_none() {
        checker.report_missing(
            "image.nvlsm",
            "the NVLink Subnet Manager needs the Fabric Manager; set image.fabric_manager",
        );
    }
    let is_name = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-._".contains(&byte))
    };
    check_items(checker, "image.packages", &image.packages, is_name, "write one package name, such as \"libibumad3\"");
    check_items(checker, "image.modules", &image.modules, is_name, "write one module name, such as \"ipmi_si\"");
    let is_argument =
        |text: &str| !["", "--"].contains(&text) && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"');
    let remedy = "write one argument, with no spaces or quotes";
    check_items(checker, "image.kernel_args", &image.kernel_args, is_argument, remedy);
    let is_source = |text: &str| text.starts_with("deb ") && !text.contains(char::is_control);
    check_items(checker, "image.apt_sources", &image.apt_sources, is_source, "write one line, \"deb URL trixie main\"");
    validate_file_targets(checker, "image.files", &image.files);
}

pub(super) fn validate_services(checker: &mut Checker, config: &Config) {
    let node_names: Vec<&str> = config.nodes.iter().map(|node| node.name.as_str()).collect();
    let node_set: HashSet<&str> = node_names.iter().copied().collect();
    for (index, service) in config.services.iter().enumerate() {
        let path = format!("service.{index}");
        validate_service(checker, &path, service);
        for (index, name) in service.nodes.iter().enumerate().filter(|(_, name)| !node_set.contains(name.as_str())) {
            checker.report_unknown_node(&format!("{path}.nodes.{index}"), name, &node_names);
        }
    }
}

fn validate_service(checker: &mut Checker, path: &str, service: &Service) {
    let (name_path, command_path) = (format!("{path}.name"), format!("{path}.command"));
    checker.check_unique(&name_path, format!("the service name {}", service.name));
    if BUILT_IN_SERVICES.contains(&service.name.as_str()) {
        checker.report(&name_path, format!("{} is a built-in service; use another name", service.name));
    }
    if !service.command.first().is_some_and(|program| program.starts_with('/')) {
        checker.report_missing(&command_path, "start the list with the program's absolute path in the image");
    }
    check_items(checker, &command_path, &service.command, |text| !text.contains('\0'), "remove the NUL character");
    for (name, value) in &service.env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            checker.report(&format!("{path}.env"), format!("{name:?} is not a valid variable; remove `=` and NUL"));
        }
    }
    validate_file_targets(checker, &format!("{path}.files"), &service.files);
}

fn check_items(checker: &mut Checker, path: &str, items: &[String], is_valid: impl Fn(&str) -> bool, remedy: &str) {
    for (index, item) in items.iter().enumerate().filter(|(_, item)| !is_valid(item)) {
        checker.report(&format!("{path}.{index}"), format!("{item:?} is not allowed here; {remedy}"));
    }
}

fn validate_file_targets(checker: &mut Checker, path: &str, files: &BTreeMap<PathBuf, PathBuf>) {
    for target in files.keys() {
        let has_parent_component = target.components().any(|component| component == Component::ParentDir);
        if !target.is_absolute() || has_parent_component || target.parent().is_none() {
            checker.report(path, format!("{target:?} is not a path in the image; write an absolute path without `..`"));
        }
    }
}
