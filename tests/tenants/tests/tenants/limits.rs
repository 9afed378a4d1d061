//! Memory limits. A simulated context takes a little over 16 MiB.

use std::{fs, io::Write};

use outboard_lease_tests::Cluster;
use outboard_test_support::{run_and_capture, wait_until};

use crate::program::{ONE_GIB_SHARE, OUT_OF_MEMORY, SUCCESS, TenantProgram, create_leased_tenant};

#[test]
fn limit_applies_to_every_allocator() {
    let cluster = Cluster::start(1, 1, "");
    let options = create_leased_tenant(&cluster, "ada", "--gpu-memory 128MiB");
    let [mut first, mut second] =
        ["shm", "tcp"].map(|link| TenantProgram::start(&cluster, &format!("{options} --link {link}")));
    for allocator in ["plain", "pitched", "async", "pinned", "registered", "stack", "heap"] {
        let request = format!("take {allocator} 70");
        assert_eq!([first.execute(&request), second.execute(&request)], [SUCCESS, OUT_OF_MEMORY], "{allocator}");
        assert_eq!(
            [first.execute("give-back"), second.execute(&request), second.execute("give-back")],
            [SUCCESS; 3],
            "{allocator}"
        );
    }
    // Managed memory fills the GPU limit first, and then the host limit.
    assert_eq!([first.execute("take managed 70"), second.execute("take plain 70")], [SUCCESS, OUT_OF_MEMORY]);
    assert_eq!([second.execute("take managed 70"), second.execute("take managed 70")], [SUCCESS, OUT_OF_MEMORY]);
    assert_eq!([first.execute("give-back"), second.execute("give-back")], [SUCCESS; 2]);
    assert_eq!(
        [first.execute("take plain 72"), second.execute("take context"), first.execute("give-back")],
        [SUCCESS, OUT_OF_MEMORY, SUCCESS]
    );
    assert_eq!(second.execute("take context"), SUCCESS);
}

#[test]
fn copy_works_at_pinned_limit() {
    let cluster = Cluster::start(1, 1, "");
    for link in ["shm", "tcp"] {
        let options = create_leased_tenant(&cluster, link, "--gpu-memory 128MiB");
        let mut program = TenantProgram::start(&cluster, &format!("{options} --link {link}"));
        let responses = ["take pinned 128", "round-trip 40", "take pinned 1"].map(|request| program.execute(request));
        assert_eq!(responses, [SUCCESS, SUCCESS, OUT_OF_MEMORY], "{link}");
    }
}

#[test]
fn tenant_sees_only_its_own_usage() {
    let cluster = Cluster::start(1, 2, "");
    let (ada, bob) = (
        create_leased_tenant(&cluster, "ada", ONE_GIB_SHARE),
        create_leased_tenant(&cluster, "bob", "--gpu-memory 2GiB"),
    );
    let [mut first, _second, mut other] = [&ada, &ada, &bob].map(|options| TenantProgram::start(&cluster, options));
    assert_eq!([first.execute("take plain 100"), other.execute("take plain 1000")], [SUCCESS; 2]);
    assert_eq!([first.execute("memory"), first.execute("view")], ["1024 891", "1024 891 2"]);
    assert_eq!([other.execute("memory"), other.execute("view")], ["2048 1031", "2048 1031 1"]);
    let mut whole = TenantProgram::start(&cluster, &create_leased_tenant(&cluster, "cy", "--gpus 1"));
    assert!(whole.execute("view").starts_with("81920 ") && whole.execute("view").split(' ').count() == 3);
}

#[test]
fn killed_program_frees_memory() {
    let cluster = Cluster::start(1, 1, "");
    let options = create_leased_tenant(&cluster, "ada", ONE_GIB_SHARE);
    let [mut first, mut second] = [(); 2].map(|()| TenantProgram::start(&cluster, &options));
    assert_eq!(
        [first.execute("take plain 900"), first.execute("take heap 50"), second.execute("take plain 100")],
        [SUCCESS, SUCCESS, OUT_OF_MEMORY]
    );
    drop(first);
    wait_until("the memory to be freed", || second.execute("take plain 1000") == SUCCESS);
}

#[test]
fn unleased_tenants_share_one_limit() {
    let cluster = Cluster::start(1, 1, "");
    let start_unleased =
        |tenant| TenantProgram::start(&cluster, &format!("--identity {}", cluster.issue_tenant(tenant)));
    let (mut ada, mut bob) = (start_unleased("ada"), start_unleased("bob"));
    assert_eq!(ada.execute("take plain 6000"), SUCCESS);
    let mut holder = TenantProgram::start(&cluster, &create_leased_tenant(&cluster, "cy", "--gpu-memory 70GiB"));
    assert_eq!([bob.execute("take plain 6000"), bob.execute("take plain 3000")], [OUT_OF_MEMORY, SUCCESS]);
    assert_eq!(holder.execute("take plain 71600"), SUCCESS);
}

#[test]
fn unleased_limit_holds_before_driver_initializes() {
    let mut cluster = Cluster::start(1, 1, "");
    let mut program = TenantProgram::start(&cluster, &format!("--identity {}", cluster.issue_tenant("ada")));
    cluster.run_cli("gpu lease job --gpu-memory 79GiB");
    cluster.kill_daemon(0);
    cluster.spawn_daemon(0, |command| _ = command.env_remove("LD_LIBRARY_PATH"));
    // The worker reports its traffic on the new daemon's accounting page once it obeys that page.
    wait_until("the adoption", || {
        program.execute("wait");
        run_and_capture(&mut cluster.cli_command("top --once --json")).is_ok_and(|(output, _)| {
            output.lines().any(|line| line.contains("\"received\": ") && !line.contains(": 0"))
        })
    });
    assert_eq!(program.execute("take plain 2000"), OUT_OF_MEMORY);
}

#[test]
fn limits_survive_daemon_restart() {
    let mut cluster = Cluster::start(1, 1, "");
    let options = create_leased_tenant(&cluster, "ada", ONE_GIB_SHARE);
    let [mut first, mut second] = [(); 2].map(|()| TenantProgram::start(&cluster, &options));
    cluster.kill_daemon(0);
    assert_eq!(
        [first.execute("take plain 600"), second.execute("take plain 600"), first.execute("take heap 200")],
        [SUCCESS, OUT_OF_MEMORY, SUCCESS]
    );
    cluster.restart_daemon(0);
    let mut third = TenantProgram::start(&cluster, &options);
    assert_eq!(
        [third.execute("take plain 300"), third.execute("take plain 100"), second.execute("take plain 100")],
        [OUT_OF_MEMORY, SUCCESS, OUT_OF_MEMORY]
    );
    cluster.run_cli("gpu release job --tenant ada");
    wait_until("the lease's workers to exit", || {
        !first.is_worker_alive() && !second.is_worker_alive() && !third.is_worker_alive()
    });
}

#[test]
fn only_worker_over_limit_is_killed() {
    let cluster = Cluster::start(1, 1, "");
    let (ada, bob) =
        (create_leased_tenant(&cluster, "ada", ONE_GIB_SHARE), create_leased_tenant(&cluster, "bob", ONE_GIB_SHARE));
    let [violator, mut sibling, mut other] = [&ada, &ada, &bob].map(|options| TenantProgram::start(&cluster, options));
    assert_eq!([sibling.execute("take plain 500"), other.execute("take plain 1000")], [SUCCESS; 2]);
    // Bypass the worker's quota check by editing the simulated GPU's record of its usage.
    let mut files =
        fs::read_dir(format!("/proc/{}/fd", violator.worker_pid)).unwrap().flat_map(|file| fs::read_link(file?.path()));
    let record = files.find(|file| file.to_string_lossy().contains("/held-")).unwrap();
    fs::File::options().write(true).open(record).unwrap().write_all(&(2u64 << 30).to_le_bytes()).unwrap();
    wait_until("the worker to be killed", || !violator.is_worker_alive());
    assert!(
        cluster.read_log().contains(&format!("killing worker {} for exceeding the memory limit", violator.worker_pid))
    );
    assert_eq!([sibling.execute("take plain 100"), other.execute("wait")], [SUCCESS; 2]);
}
