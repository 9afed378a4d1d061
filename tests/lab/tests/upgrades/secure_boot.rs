//! Firmware that trusts only the cluster's own keys.

use std::fs;

use outboard_lab::{Boot, Hardware, Lab, Machine};
use outboard_test_support::run_expecting_failure;

use crate::variants::{build_upgrade, write_variant_config};

const SECURE_BOOT_KEY: &str = "secure_boot = 'keys/secure-boot'";

/// The Secure Boot keys cannot be put into an image, even if they are outside the cluster's key directory.
fn check_keys_stay_out_of_image(lab: &Lab) {
    let [default_directory, moved_directory] = ["keys/secure-boot", "moved"].map(|path| lab.directory.join(path));
    fs::rename(&default_directory, &moved_directory).unwrap();
    write_variant_config(lab, "0", "secure_boot = 'moved'");
    lab.write_config(&lab.read_config().replace("= \"variant\"", "= \"moved/db.key\""));
    run_expecting_failure(&mut lab.image_build_command("disk --out out"), "the cluster's keys");
    fs::rename(moved_directory, default_directory).unwrap();
}

#[test]
fn only_signed_kernel_boots() {
    let lab = Lab::new("secure-boot", &[]);
    write_variant_config(&lab, "0", "");
    let unsigned_disk = lab.build_disk("unsigned", 512);
    build_upgrade(&lab, "unsigned", "0", "");
    lab.run_image_build("secure-boot-keys");
    run_expecting_failure(&mut lab.image_build_command("secure-boot-keys"), "never overwritten");
    check_keys_stay_out_of_image(&lab);
    write_variant_config(&lab, "0", SECURE_BOOT_KEY);
    let disk = lab.build_disk("out", 512);
    disk.copy_esp_file(&unsigned_disk, "/EFI/outboard/a.efi", "/unsigned.efi");
    build_upgrade(&lab, "signed", "0", &format!("{SECURE_BOOT_KEY}\nkernel_args = ['variant=1']"));

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::SecureBoot(&disk), Hardware::default());
    machine.console().expect_line("successfully enrolled");
    machine.wait_for_shell();
    machine.wait_for_log("Secure boot enabled");
    machine.wait_for_log("Kernel is locked down");
    lab.wait_until_healthy();
    lab.run_cuda_program();

    machine.wait_for_log("initd: root image verified");
    run_expecting_failure(&mut lab.outboard_command("upgrade unsigned"), "Secure Boot");
    lab.run_outboard("upgrade signed");
    machine.run_shell("grep variant=1 /proc/cmdline");
    assert_eq!(lab.get_slots()[0]["name"], "b");

    machine.run_shell("cp /boot/unsigned.efi /boot/EFI/outboard/b.efi");
    machine.console().skip_to_end();
    lab.run_outboard("reboot n1");
    let error = machine.console().expect_line("b.efi").to_lowercase();
    assert!(error.contains("access denied") || error.contains("security violation"), "{error}");
    // The boot loader has exited, and the firmware tries its other boot options.
    machine.console().expect_line("BdsDxe: failed to start");
    // QEMU can hang if it gets SIGTERM while this firmware runs.
    machine.simulate_power_failure();
}
