//! Images that a test can tell apart by the contents of `/etc/variant`.

use std::fs;

use outboard_lab::{
    Lab,
    config::{SHELL, SIMULATED_GPU, format_cluster},
};

/// Writes a cluster file whose image has `variant` in `/etc/variant`, with `image_keys` under `[image]`.
pub fn write_variant_config(lab: &Lab, variant: &str, image_keys: &str) {
    fs::write(lab.directory.join("variant"), variant).unwrap();
    let cluster = format_cluster("gpu-server");
    lab.write_config(&format!(
        "{cluster}\n[image]\n{image_keys}\n{SIMULATED_GPU}\"/etc/variant\" = \"variant\"\n{SHELL}"
    ));
}

/// Builds an upgrade in `output_directory`, and leaves the cluster file unchanged.
pub fn build_upgrade(lab: &Lab, output_directory: &str, variant: &str, image_keys: &str) {
    let original_config = lab.read_config();
    write_variant_config(lab, variant, image_keys);
    lab.run_image_build(&format!("upgrade --out {output_directory}"));
    lab.write_config(&original_config);
}
