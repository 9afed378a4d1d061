//! Measures a GPU server's image against its size and time limits. Fails if one is exceeded.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{SHELL, SIMULATED_GPU, format_cluster},
};
use outboard_test_support::get_artifact_path;

const MB: f64 = 1e6;
const RUN_COUNT: usize = 5;

struct Measurement {
    name: &'static str,
    value: f64,
    limit: f64,
    note: String,
}

fn main() -> ExitCode {
    let measurements: Vec<_> = measure_image().into_iter().chain(measure_running_node()).collect();
    println!("\n{:<36} {:>9} {:>8}", "", "measured", "at most");
    for Measurement { name, value, limit, note } in &measurements {
        println!("{name:<36} {value:>9.2} {limit:>8.2}  {:<6} {note}", if value <= limit { "met" } else { "MISSED" });
    }
    let all_met = measurements.iter().all(|measurement| measurement.value <= measurement.limit);
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the median of `samples`, and their range as text.
fn summarize_samples(mut samples: Vec<f64>) -> (f64, String) {
    samples.sort_by(f64::total_cmp);
    let count = samples.len();
    (samples[count / 2], format!("median of {count}, {:.2} to {:.2}", samples[0], samples[count - 1]))
}

fn measure_image() -> [Measurement; 4] {
    let lab = Lab::new("bench-plain", &[&format_cluster("gpu-server")]);
    lab.run_image_build("netboot --out files");
    lab.run_image_build("unpack --out root");
    let manifest = fs::read(lab.directory.join("files/gpu-server/boot.json")).unwrap();
    let root_bytes = serde_json::from_slice::<serde_json::Value>(&manifest).unwrap()["root_bytes"].as_f64().unwrap();

    // initd is in the initrd, not in the root, but it counts too.
    let mut executables = vec!["initd".to_owned()];
    let mut unpacked_bytes = 0;
    for entry in walkdir::WalkDir::new(lab.directory.join("root")).sort_by_file_name() {
        let entry = entry.unwrap();
        let metadata = entry.path().symlink_metadata().unwrap();
        unpacked_bytes += if metadata.is_file() { metadata.len() } else { 0 };
        if metadata.is_file() && metadata.permissions().mode() & 0o111 != 0 {
            executables.push(entry.file_name().to_string_lossy().into_owned());
        }
    }

    let time_rebuild = |run_index| {
        lab.write_config(&format!("{}mtu = {}\n", format_cluster("gpu-server"), 1400 + run_index));
        let start = Instant::now();
        lab.build_disk("out", 512);
        start.elapsed().as_secs_f64()
    };
    let (rebuild_seconds, range) = summarize_samples((0..RUN_COUNT).map(time_rebuild).collect());
    let initd_bytes = get_artifact_path("dist/bin/initd").metadata().unwrap().len() as f64;
    let note = format!("with its verity tree; {:.1} unpacked", unpacked_bytes as f64 / MB);
    [
        Measurement { name: "root without NVIDIA's files, MB", value: root_bytes / MB, limit: 40.0, note },
        Measurement { name: "executables", value: executables.len() as f64, limit: 8.0, note: executables.join(" ") },
        Measurement { name: "initd, MB", value: initd_bytes / MB, limit: 1.0, note: String::new() },
        Measurement { name: "rebuild after a config change, s", value: rebuild_seconds, limit: 5.0, note: range },
    ]
}

/// Returns the kernel's timestamp, in seconds, of the first log line that contains `text`.
fn get_log_timestamp(machine: &Machine, text: &str) -> f64 {
    machine.wait_for_log(text).split(['[', ']']).nth(1).unwrap().trim().parse().unwrap()
}

/// Returns one field of `smaps_rollup` in megabytes, summed over every process except the lab's shell.
fn sum_process_memory(machine: &Machine, field: &str) -> f64 {
    let pids = "1 $(cat $(find /sys/fs/cgroup -mindepth 2 -name cgroup.procs | grep -v lab-shell))";
    let sum = format!("awk '$1 == \"{field}:\" {{ sum += $2 }} END {{ print sum }}'");
    let kibibytes = machine.run_shell(&format!("for pid in {pids}; do cat /proc/$pid/smaps_rollup; done | {sum}"));
    kibibytes.parse::<f64>().unwrap() * 1024.0 / MB
}

fn measure_running_node() -> [Measurement; 2] {
    let lab = Lab::new("bench-running", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    lab.isolate_network();
    let (mut kernel_times, mut user_times, mut pss_sizes, mut rss_sizes) = (vec![], vec![], vec![], vec![]);
    for run_index in 0..RUN_COUNT {
        let mut machine = Machine::start(&lab, &format!("n1-{run_index}"), Boot::Disk(&disk), Hardware::default());
        machine.wait_for_shell();
        let init_start = get_log_timestamp(&machine, "Run /init as init process");
        kernel_times.push(init_start);
        user_times.push(get_log_timestamp(&machine, "initd: noded is ready") - init_start);
        lab.wait_until_healthy();
        thread::sleep(Duration::from_secs(5));
        pss_sizes.push(sum_process_memory(&machine, "Pss"));
        rss_sizes.push(sum_process_memory(&machine, "Rss"));
    }
    let [(kernel_time, _), (user_time, time_range), (pss, pss_range), (rss, _)] =
        [kernel_times, user_times, pss_sizes, rss_sizes].map(summarize_samples);
    let memory_note = format!("{pss_range}; simulated GPU; {rss:.1} with shared pages counted for each process");
    let time_note = time_range + "; emulated";
    [
        Measurement { name: "idle user space (PSS), MB", value: pss, limit: 32.0, note: memory_note },
        Measurement { name: "initd's start to D-Bus ready, s", value: user_time, limit: kernel_time, note: time_note },
    ]
}
