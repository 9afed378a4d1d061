//! The worker sandbox. The simulated GPU runs kernels inside the worker, so a kernel can make system calls as a
//! compromised worker would.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use nix::{libc::*, unistd::Uid};
use outboard_lease_tests::Cluster;
use outboard_test_support::wait_until;

use crate::program::{ONE_GIB_SHARE, TenantProgram, create_leased_tenant};

impl TenantProgram {
    /// Makes a system call in the worker. Returns its `errno`, or 0 on success.
    fn run_syscall(&mut self, number: c_long, arguments: &str) -> c_int {
        -c_int::try_from(self.execute(&format!("call {number} {arguments}")).parse::<i64>().unwrap().min(0)).unwrap()
    }

    /// Returns the words after `label` in the worker's `/proc/PID/FILE`.
    fn read_proc_fields(&self, file: &str, label: &str) -> Vec<String> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.worker_pid)).unwrap();
        text.lines().find_map(|line| line.strip_prefix(label)).unwrap().split_whitespace().map(String::from).collect()
    }
}

#[test]
fn worker_cannot_access_files_network_or_processes() {
    let cluster = Cluster::start(1, 1, "");
    let [mut ada, bob] = ["ada", "bob"]
        .map(|tenant| TenantProgram::start(&cluster, &create_leased_tenant(&cluster, tenant, ONE_GIB_SHARE)));
    let (other_pid, key) = (bob.worker_pid, cluster.file.keys().node_path(&"gpu0".parse().unwrap()));
    // These are world-writable, so only the sandbox can deny access.
    let public_directory = tempfile::tempdir().unwrap();
    let public_file = public_directory.path().join("public_file");
    fs::write(&public_file, "").unwrap();
    for path in [public_directory.path(), &public_file] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let (key, public_file) = (key.display(), public_file.display());

    assert_eq!(ada.run_syscall(SYS_open, &format!("/dev/null {O_RDWR}")), 0);
    assert_eq!(ada.run_syscall(SYS_socket, &format!("{AF_UNIX} {SOCK_SEQPACKET}")), 0);
    let files = [
        format!("{key} {O_RDONLY}"),
        format!("{public_file} {O_RDONLY}"),
        format!("{public_file}-new {} 384", O_WRONLY | O_CREAT),
        format!("/dev/full {O_RDONLY}"),
        format!("/proc/{other_pid}/mem {O_RDONLY}"),
    ];
    for file in files {
        assert_eq!(ada.run_syscall(SYS_open, &file), EACCES, "{file}; does this kernel support Landlock?");
    }
    assert_eq!(ada.run_syscall(SYS_unlink, &public_file.to_string()), EACCES);
    let calls = [
        (SYS_socket, format!("{AF_INET} {SOCK_STREAM}")),
        (SYS_socket, format!("{AF_INET6} {SOCK_DGRAM}")),
        (SYS_socket, format!("{AF_NETLINK} {SOCK_RAW}")),
        (SYS_socket, format!("{AF_UNIX} {SOCK_DGRAM}")),
        (SYS_socketpair, format!("{AF_UNIX} {SOCK_DGRAM}")),
        (SYS_connect, "-1".into()),
        (SYS_ioctl, format!("-1 {TIOCSTI}")),
        (SYS_ioctl, format!("-1 {TIOCLINUX}")),
        (SYS_fork, String::new()),
        (SYS_clone, SIGCHLD.to_string()),
        (SYS_execve, public_file.to_string()),
        (SYS_kill, format!("{other_pid} 0")),
        (SYS_tgkill, format!("{other_pid} {other_pid} 0")),
        (SYS_prlimit64, other_pid.to_string()),
        (SYS_ptrace, format!("{PTRACE_PEEKDATA} {other_pid}")),
        (SYS_process_vm_readv, other_pid.to_string()),
        (SYS_setresuid, "-1 -1 -1".into()),
        (SYS_unshare, "0".into()),
        (SYS_io_uring_setup, String::new()),
    ];
    for (call, arguments) in calls {
        assert_eq!(ada.run_syscall(call, &arguments), ENOSYS, "call {call} with {arguments}");
    }
    assert_eq!(ada.read_proc_fields("limits", "Max core file size"), ["0", "0", "bytes"]);
    assert_eq!(ada.read_proc_fields("oom_score_adj", ""), ["1000"]);
}

#[test]
#[ignore = "needs root; run `make test-sharing-root`"]
fn each_tenant_has_its_own_user() {
    assert!(Uid::effective().is_root());
    let cluster = Cluster::start(1, 1, "");
    let [ada, bob] = ["ada", "bob"].map(|tenant| create_leased_tenant(&cluster, tenant, ONE_GIB_SHARE));
    let programs = [&ada, &ada, &bob].map(|options| TenantProgram::start(&cluster, options));
    let [first, second, other] = programs.each_ref().map(|program| program.read_proc_fields("status", "Uid:"));
    assert!(first == second && first != other, "{first:?} {second:?} {other:?}");
    assert!(first.iter().all(|user| *user == first[0] && user != "0"), "{first:?}");
    assert!(programs[0].read_proc_fields("limits", "Max processes")[1].parse::<u32>().unwrap() <= 16_384);
}

#[test]
#[ignore = "needs root; run `make test-sharing-root`"]
fn jit_cache_is_private_to_tenant_and_server() {
    assert!(Uid::effective().is_root());
    let clusters = [(); 2].map(|()| Cluster::start(1, 1, ""));
    let start_tenant =
        |cluster, tenant| TenantProgram::start(cluster, &create_leased_tenant(cluster, tenant, ONE_GIB_SHARE));
    let ada = create_leased_tenant(&clusters[0], "ada", "--gpu-memory 2GiB");
    let mut first = TenantProgram::start(&clusters[0], &ada);
    let environment = fs::read_to_string(format!("/proc/{}/environ", first.worker_pid)).unwrap();
    let cache = environment.split('\0').find_map(|variable| variable.strip_prefix("CUDA_CACHE_PATH=")).unwrap();
    // Driver 580 stores a cache entry with these calls.
    let mkdir_errno = first.run_syscall(SYS_mkdir, &format!("{cache}/7 {S_IRWXU}"));
    assert_eq!(
        (mkdir_errno, first.run_syscall(SYS_open, &format!("{cache}/7/code {} {S_IRWXU}", O_WRONLY | O_CREAT))),
        (0, 0)
    );
    let cache_directory = fs::read_link(cache.replace("self", &first.worker_pid.to_string())).unwrap();
    drop(first);

    let read_arguments = format!("{cache}/7/code {O_RDONLY}");
    assert_eq!(TenantProgram::start(&clusters[0], &ada).run_syscall(SYS_open, &read_arguments), 0);
    for mut other in [start_tenant(&clusters[0], "bob"), start_tenant(&clusters[1], "ada")] {
        assert_eq!(other.run_syscall(SYS_open, &read_arguments), ENOENT);
        let relative_path = Path::new(cache).join("..").join(cache_directory.file_name().unwrap());
        for (path, errno) in [(&cache_directory, ENOENT), (&relative_path, EACCES)] {
            assert_eq!(other.run_syscall(SYS_open, &format!("{} {O_RDONLY}", path.display())), errno, "{path:?}");
        }
    }
    fs::remove_dir_all(cache_directory).unwrap();
}

#[test]
#[ignore = "needs root; run `make test-sharing-root`"]
fn shared_memory_is_private_and_limited() {
    assert!(Uid::effective().is_root());
    let cluster = Cluster::start(1, 1, "");
    // A tenant's file system serves all servers on the machine, so no other test uses these names.
    let [full, other] =
        ["shm-full", "shm-other"].map(|tenant| create_leased_tenant(&cluster, tenant, "--gpu-memory 2GiB"));
    let [mut first, mut other] = [&full, &other].map(|options| TenantProgram::start(&cluster, options));
    let allocate_file = |program: &mut TenantProgram, name: &str, size_mib: u64| {
        let fd = program.execute(&format!("call {SYS_open} /dev/shm/{name} {} {S_IRWXU}", O_RDWR | O_CREAT));
        program.run_syscall(SYS_fallocate, &format!("{fd} 0 0 {}", size_mib << 20))
    };
    let is_visible = |program: &mut TenantProgram| program.run_syscall(SYS_access, "/dev/shm/large 0") == 0;
    assert_eq!([allocate_file(&mut first, "large", 400), allocate_file(&mut first, "excess", 200)], [0, ENOSPC]);
    assert_eq!(allocate_file(&mut other, "small", 1), 0);
    assert!(!is_visible(&mut other) && !Path::new("/dev/shm/large").exists());
    assert!(is_visible(&mut TenantProgram::start(&cluster, &full)));

    let worker_directory = format!("/proc/{}", first.worker_pid);
    drop(first);
    wait_until("the worker's exit", || !Path::new(&worker_directory).exists());
    assert!(!is_visible(&mut TenantProgram::start(&cluster, &full)));
}
