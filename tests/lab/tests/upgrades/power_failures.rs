//! Power failures during upgrades, rollbacks and config applies.
//!
//! Each failure occurs a seeded number of disk writes after a step has started. Writes are throttled, so that a
//! failure can fall between two writes that would otherwise be microseconds apart.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
    process::Command,
    thread,
    time::Duration,
};

use outboard_lab::{Boot, Disk, Hardware, Lab, Machine};
use outboard_test_support::run_expecting_success;
use serde_json::Value;

use crate::variants::{build_upgrade, write_variant_config};

const SEED: u64 = 8;
const THROTTLED_WRITES_PER_SECOND: u32 = 10;
const VARIANTS: [&str; 3] = ["0", "1", "2"];
/// Hashes files that no step may change.
const HASH_CONSTANT_FILES: &str =
    "sha256sum /var/lib/outboard/canary /boot/keys/nodes/n1.pem /boot/EFI/BOOT/BOOTX64.EFI";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Upload,
    /// Writing the trial's boot entry, and shutting down.
    ScheduleTrial,
    /// From the boot loader's rename of that entry to the new system's first writes.
    TrialBoot,
    Confirm,
    ApplyConfig,
}

struct FailurePlan {
    failure_count: usize,
    /// What the command prints when the step starts.
    start_message: &'static str,
    /// The range from which the number of writes before the failure is drawn.
    write_counts: Range<u64>,
}

impl Step {
    const ALL: [Self; 5] = [Self::Upload, Self::ScheduleTrial, Self::TrialBoot, Self::Confirm, Self::ApplyConfig];

    fn get_plan(self) -> FailurePlan {
        let (failure_count, start_message, write_counts) = match self {
            Self::Upload => (5, "sending", 1..160),
            Self::ScheduleTrial => (3, "rebooting into", 1..8),
            Self::TrialBoot => (3, "rebooting into", 15..45),
            Self::Confirm => (4, "confirming", 1..8),
            Self::ApplyConfig => (5, "", 1..20),
        };
        FailurePlan { failure_count, start_message, write_counts }
    }
}

#[test]
fn node_survives_twenty_power_failures() {
    let lab = Lab::new("power", &[]);
    write_variant_config(&lab, "0", "");
    let disk = lab.build_disk("out", 512);
    VARIANTS.iter().for_each(|variant| build_upgrade(&lab, variant, variant, ""));
    let mut rng = fastrand::Rng::with_seed(SEED);
    let mut failures: Vec<_> =
        Step::ALL.into_iter().flat_map(|step| vec![step; step.get_plan().failure_count]).collect();
    // The upload failures stay first, because each empties the inactive slot and the other steps need it filled.
    rng.shuffle(&mut failures[Step::Upload.get_plan().failure_count..]);

    lab.isolate_network();
    let mut machine = boot_node(&lab, &disk, 0);
    machine.wait_for_log("initd: state partition size");
    machine.run_shell("head -c 1000000 /dev/urandom >/var/lib/outboard/canary; sync");
    let (expected_hashes, mut applied_count) = (machine.run_shell(HASH_CONSTANT_FILES), 0);
    for (failure_number, step) in (1..).zip(failures) {
        let old_config = lab.read_config();
        let old_config_number = lab.wait_for_status()["config_number"].as_u64().unwrap();
        let (old_variant, new_variant, arguments) = choose_command(&lab, step);
        if step == Step::ApplyConfig {
            lab.write_config(&format!("{old_config}\n# Change {failure_number}.\n"));
        }

        let planned_writes = rng.u64(step.get_plan().write_counts);
        let failure = run_until_failure(&lab, machine, &arguments, step, planned_writes);
        machine = boot_node(&lab, &disk, failure_number);

        let (variant, [running_slot, inactive_slot]) = (machine.run_shell("cat /etc/variant"), lab.get_slots());
        assert!([old_variant, new_variant].contains(&variant.as_str()), "{variant}");
        assert_eq!(running_slot["image"], read_image_id(&lab, &variant));
        let is_new_variant_good = variant == new_variant && running_slot["state"] == "good";
        assert!(!failure.output.contains(": runs") || is_new_variant_good, "a confirmed image was lost");
        assert_eq!(machine.run_shell(HASH_CONSTANT_FILES), expected_hashes);
        machine.wait_for_log("initd: root image verified");

        let active_config = lab.retry_outboard("config get n1");
        let may_have_old_config = !(step == Step::ApplyConfig && failure.has_command_succeeded);
        assert!(
            active_config == lab.read_config() || (active_config == old_config && may_have_old_config),
            "{active_config}"
        );
        assert_eq!(lab.wait_for_status()["config_number"], old_config_number + u64::from(active_config != old_config));
        assert_eq!(machine.run_shell("cat /boot/cluster.toml"), active_config.trim());
        applied_count += usize::from(active_config != old_config);
        println!(
            "failure {failure_number:2}: `{arguments}`, {step:?}, after write {} (planned {planned_writes}): variant \
             {old_variant} -> {variant} ({}, inactive slot {}), {applied_count} configs applied",
            failure.write_count, running_slot["state"], inactive_slot["state"]
        );
        print!(
            "{}",
            machine.try_run_shell("dmesg | grep -B2 'share clusters'").map_or(String::new(), |repair| repair + "\n")
        );
        lab.write_config(&active_config);
        if running_slot["state"] != "good" {
            // The failure occurred before the trial boot, which is this one. Running the command again resumes it.
            lab.run_outboard(&format!("upgrade {variant}"));
        }
    }
    check_final_state(&lab, machine, &disk);
}

/// After all failures, the node can still be upgraded, and its file systems are consistent.
fn check_final_state(lab: &Lab, mut machine: Machine, disk: &Disk) {
    let old_variant = machine.run_shell("cat /etc/variant");
    let new_variant = VARIANTS.into_iter().find(|&variant| variant != old_variant).unwrap();
    lab.run_outboard(&format!("upgrade {new_variant}"));
    assert_eq!(machine.run_shell("cat /etc/variant"), new_variant);
    machine.run_shell("umount /boot && /usr/sbin/fsck.fat -n /dev/vda1");
    lab.run_outboard("reboot n1 --power-off");
    machine.wait_for_exit();
    run_expecting_success(Command::new("e2fsck").args(["-fn", &disk.get_state_partition()]));
}

/// Returns the running variant, the variant after the command, and the arguments of an `outboard` command that
/// includes `step`.
fn choose_command(lab: &Lab, step: Step) -> (&'static str, &'static str, String) {
    let [running_slot, inactive_slot] = lab.get_slots();
    let find_variant = |slot: &Value| VARIANTS.into_iter().find(|variant| slot["image"] == read_image_id(lab, variant));
    let (running, inactive) = (find_variant(&running_slot).unwrap(), find_variant(&inactive_slot));
    let unused = VARIANTS.into_iter().find(|&variant| variant != running && Some(variant) != inactive).unwrap();
    match (step, inactive) {
        (Step::ApplyConfig, _) => (running, running, "config apply".to_owned()),
        (Step::Upload, _) | (_, None) => (running, unused, format!("upgrade {unused}")),
        (_, Some(inactive)) if inactive_slot["state"] == "good" => (running, inactive, "rollback n1".to_owned()),
        (_, Some(inactive)) => (running, inactive, format!("upgrade {inactive}")),
    }
}

fn read_image_id(lab: &Lab, variant: &str) -> String {
    let file = File::open(lab.directory.join(variant).join("gpu-server.upgrade")).unwrap();
    let header = BufReader::new(file).lines().nth(1).unwrap().unwrap();
    let get_field = |json: &str, key| serde_json::from_str::<Value>(json).unwrap()[key].as_str().unwrap().to_owned();
    get_field(&get_field(&header, "manifest"), "image")
}

fn boot_node(lab: &Lab, disk: &Disk, boot_number: usize) -> Machine {
    let mut machine = Machine::start(lab, &format!("boot{boot_number}"), Boot::Disk(disk), Hardware::default());
    machine.wait_for_shell();
    lab.wait_until_healthy();
    assert!(!machine.console().read_all().contains("cannot boot"));
    assert_eq!(machine.run_shell("grep -cE ' /(boot vfat|var ext4) rw' /proc/mounts"), "2");
    machine
}

struct FailureResult {
    /// The writes between the start of the step and the failure.
    write_count: u64,
    output: String,
    has_command_succeeded: bool,
}

/// Runs `outboard {arguments}`, and simulates a power failure `planned_writes` into `step`, or when the command exits.
fn run_until_failure(
    lab: &Lab,
    mut machine: Machine,
    arguments: &str,
    step: Step,
    planned_writes: u64,
) -> FailureResult {
    let mut drive = machine.open_drive_monitor();
    if step == Step::ApplyConfig {
        drive.throttle_writes(THROTTLED_WRITES_PER_SECOND);
    }
    let mut command = lab.spawn("command", &mut lab.outboard_command(arguments));
    let (mut writes_at_start, mut is_throttled) = (drive.get_write_count(), false);
    let write_count = loop {
        let (exit_status, output, total_writes) = (command.try_wait(), command.log.read_all(), drive.get_write_count());
        // The drain starts once the upload is complete.
        if !is_throttled && output.contains("drain") {
            drive.throttle_writes(THROTTLED_WRITES_PER_SECOND);
            is_throttled = true;
        }
        let has_started = output.contains(step.get_plan().start_message);
        assert!(exit_status.is_none_or(|status| status.success() && has_started), "`{arguments}` failed:\n{output}");
        if !has_started {
            writes_at_start = total_writes;
        } else if exit_status.is_some() || total_writes - writes_at_start >= planned_writes {
            break total_writes - writes_at_start;
        }
        thread::sleep(Duration::from_millis(10));
    };
    let console_text = machine.console().read_all();
    assert!(!console_text.contains("FAT-fs"), "{console_text}");
    machine.simulate_power_failure();
    let has_command_succeeded = command.try_wait().is_some_and(|status| status.success());
    FailureResult { write_count, output: command.log.read_all(), has_command_succeeded }
}
