//! Checks that time sharing breaks no program. `tests/gpu/sharing.py` measures how accurately it divides time.

use outboard_lease_tests::Cluster;

use crate::program::{SUCCESS, TenantProgram, create_leased_tenant};

/// Starts a tenant with the lease `options` whose kernel spins. Also returns the run options of a second tenant with weight 1.
fn start_spinning_tenant(cluster: &Cluster, options: &str) -> (TenantProgram, String) {
    let spinner_options = create_leased_tenant(cluster, "ada", &format!("--gpu-memory 1GiB {options}"));
    let mut spinner = TenantProgram::start(cluster, &spinner_options);
    let other_options = create_leased_tenant(cluster, "bob", "--gpu-memory 8GiB");
    // A worker reports its work only while the GPU is shared.
    let _other_program = TenantProgram::start(cluster, &other_options);
    assert_eq!(spinner.execute("spin"), SUCCESS);
    (spinner, other_options)
}

fn assert_not_starved_by(spinner_options: &str) {
    let cluster = Cluster::start(1, 1, "");
    let (mut spinner, options) = start_spinning_tenant(&cluster, spinner_options);
    let mut program = TenantProgram::start(&cluster, &options);
    assert_eq!([program.execute("queue 100"), program.execute("wait")], ["queued", SUCCESS]);
    assert_eq!(spinner.execute("spin"), SUCCESS);
}

#[test]
fn low_weight_tenant_is_not_starved() {
    assert_not_starved_by("--weight 10");
}

#[test]
fn low_priority_tenant_is_not_starved() {
    assert_not_starved_by("--priority 1");
}

#[test]
fn graphs_and_blocked_streams_work_under_contention() {
    let cluster = Cluster::start(1, 1, "");
    let (_spinner, options) = start_spinning_tenant(&cluster, "--weight 1");
    let all_cases = cluster.run_cli(&format!("run {options} -- ./cases --list"));
    let is_relevant = |case: &&str| ["graph", "capture", "behind-wait", "reset"].iter().any(|word| case.contains(word));
    let cases: Vec<_> = all_cases.lines().filter(is_relevant).collect();
    assert!(cases.len() > 3, "{all_cases}");
    for case in cases {
        cluster.run_cli(&format!("run {options} -- ./cases {case}"));
    }
}
