//! Images with NVIDIA's real driver. Each build compiles its kernel modules, which takes minutes.

use std::{fs, process::Command};

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{SHELL, format_cluster},
};
use outboard_test_support::{get_repository_path, run_expecting_success};

const LIBRARY_DIRECTORY: &str = "usr/lib/x86_64-linux-gnu";

/// The same driver, repacked as a `.run` installer, gives the same files as Debian's packages.
fn check_run_installer(lab: &Lab, version: &str) {
    let script = get_repository_path("tests/lab/pack-run.sh");
    run_expecting_success(Command::new("bash").arg(script).current_dir(&lab.directory));
    lab.write_config(&lab.read_config().replace("\"debian\"", "\"driver.run\""));
    lab.run_image_build("unpack --out run");
    for directory in [LIBRARY_DIRECTORY, "usr/lib/firmware", "usr/lib/modules"] {
        let paths = ["debian/n1", "run/n1"].map(|root| lab.directory.join(root).join(directory));
        run_expecting_success(Command::new("diff").arg("-rq").args(paths));
    }
    let directories = ["driver".to_owned(), format!("debian/n1/{LIBRARY_DIRECTORY}")];
    let libcuda_paths =
        directories.map(|directory| lab.directory.join(directory).join(format!("libcuda.so.{version}")));
    run_expecting_success(Command::new("cmp").args(libcuda_paths));
}

/// Like `ldd -r`, makes the loader bind every symbol of every library and report those that it cannot find.
fn check_libraries_resolve(machine: &Machine) {
    let libraries = machine.run_shell(&format!("find /{LIBRARY_DIRECTORY} -type f -name 'lib*.so*'"));
    assert!(libraries.contains("libnvidia-ptxjitcompiler") && libraries.contains("libnvidia-nvvm"));
    for library in libraries.lines() {
        let loader = "LD_TRACE_LOADED_OBJECTS=1 LD_WARN=1 LD_BIND_NOW=1 /lib64/ld-linux-x86-64.so.2";
        let report = machine.run_shell(&format!("{loader} {library}"));
        assert!(!report.contains("not found") && !report.contains("undefined symbol"), "{library}:\n{report}");
    }
    println!("{} libraries resolve", libraries.lines().count());
}

#[test]
fn debian_driver_loads() {
    let lab = Lab::new("nvidia", &[&format_cluster("gpu-server"), "[image]\nnvidia = \"debian\"\n", SHELL]);
    lab.run_image_build("unpack --out debian");
    let mut build = lab.spawn("build", &mut lab.image_build_command("netboot --out files"));
    println!("The driver supports CUDA {}", build.log.expect_line("supports programs built for CUDA "));
    let disk = lab.build_disk("out", 512);
    let version = fs::read_to_string(lab.directory.join("debian/n1/etc/outboard/nvidia-version")).unwrap();
    check_run_installer(&lab, version.trim());

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::default());
    machine.wait_for_shell();
    println!("{}", machine.wait_for_log("NVRM: No NVIDIA GPU found"));
    lab.wait_for_problem("NVIDIA");
    machine.run_shell(&format!("ls /lib/firmware/nvidia/{}/gsp_*.bin", version.trim()));
    check_libraries_resolve(&machine);
}

#[test]
fn secure_boot_requires_module_signature() {
    let image = "[image]\nnvidia = \"debian\"\nsecure_boot = \"keys/secure-boot\"\n";
    let lab = Lab::new("nvidia-signed", &[&format_cluster("gpu-server"), image, SHELL]);
    lab.run_image_build("secure-boot-keys");
    let disk = lab.build_disk("out", 512);

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::SecureBoot(&disk), Hardware::default());
    machine.wait_for_shell();
    machine.wait_for_log("Kernel is locked down");
    println!("{}", machine.wait_for_log("NVRM: No NVIDIA GPU found"));
    // Without its last byte, the module no longer ends in the signature marker.
    machine
        .run_shell("m=$(echo /lib/modules/*/updates/nvidia.ko); head -c $(($(stat -c %s $m) - 1)) $m >/tmp/nvidia.ko");
    assert!(machine.try_run_shell("insmod /tmp/nvidia.ko").is_err());
    println!("{}", machine.wait_for_log("unsigned module"));
}
