//! Restricts system calls with seccomp.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

#[rustfmt::skip]
const ALLOWED_SYSTEM_CALLS: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_get_mempolicy, SYS_madvise, SYS_mbind, SYS_membarrier, SYS_memfd_create, SYS_mincore, SYS_mlock,
    SYS_mmap, SYS_mprotect, SYS_mremap, SYS_msync, SYS_munlock, SYS_munmap, SYS_set_mempolicy,
    // Files, within what Landlock allows.
    SYS_access, SYS_close, SYS_dup, SYS_dup2, SYS_dup3, SYS_faccessat, SYS_faccessat2, SYS_fallocate, SYS_fchmod,
    SYS_fcntl, SYS_flock, SYS_fstat, SYS_fstatfs, SYS_ftruncate, SYS_getcwd, SYS_getdents64, SYS_lseek,
    SYS_lstat, SYS_mkdir, SYS_newfstatat, SYS_open, SYS_openat, SYS_pread64, SYS_pwrite64, SYS_read, SYS_readlink,
    SYS_readlinkat, SYS_readv, SYS_rmdir, SYS_stat, SYS_statfs, SYS_statx, SYS_umask, SYS_unlink, SYS_write,
    SYS_writev,
    // Inherited and listening sockets. `connect` is not allowed.
    SYS_accept, SYS_accept4, SYS_bind, SYS_getsockname, SYS_getsockopt, SYS_listen, SYS_recvfrom, SYS_recvmsg,
    SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
    // Waiting and time.
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
    SYS_epoll_wait, SYS_eventfd2, SYS_futex, SYS_gettimeofday, SYS_nanosleep, SYS_pipe, SYS_pipe2, SYS_poll, SYS_ppoll,
    SYS_pselect6, SYS_restart_syscall, SYS_sched_yield, SYS_select, SYS_time,
    // The threads and signals of this process.
    SYS_exit, SYS_exit_group, SYS_getcpu, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getpid, SYS_getppid,
    SYS_getpriority, SYS_getrandom, SYS_getrlimit, SYS_getrusage, SYS_gettid, SYS_getuid, SYS_prctl,
    SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_get_priority_max,
    SYS_sched_get_priority_min, SYS_sched_getaffinity, SYS_sched_getparam, SYS_sched_getscheduler,
    SYS_sched_setaffinity, SYS_set_robust_list, SYS_sigaltstack, SYS_sysinfo, SYS_uname,
];

/// Applies the filter to every thread. Other system calls fail with `ENOSYS`.
pub fn restrict_system_calls() -> anyhow::Result<()> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let build_rule = |conditions: &[(u8, SeccompCmpOp, u64)]| {
        let conditions = conditions.iter().cloned().map(|(argument_index, comparison, value)| {
            SeccompCondition::new(argument_index, SeccompCmpArgLen::Dword, comparison, value)
        });
        SeccompRule::new(conditions.collect::<Result<_, _>>()?)
    };
    let mut rules: BTreeMap<_, _> = ALLOWED_SYSTEM_CALLS.iter().map(|&number| (number, Vec::new())).collect();
    // Datagram sockets are excluded: they need no `connect`, and could reach the system log.
    let unix_socket_rule =
        |kind: c_int| build_rule(&[(0, Eq, AF_UNIX as u64), (1, MaskedEq(0xf), kind.unsigned_abs().into())]);
    for number in [SYS_socket, SYS_socketpair] {
        rules.insert(number, vec![unix_socket_rule(SOCK_STREAM)?, unix_socket_rule(SOCK_SEQPACKET)?]);
    }
    rules.insert(SYS_clone, vec![build_rule(&[(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)])?]);
    rules.insert(SYS_tgkill, vec![build_rule(&[(0, Eq, std::process::id().into())])?]);
    rules.insert(SYS_prlimit64, vec![build_rule(&[(0, Eq, 0)])?]);
    // Standard error may be the operator's terminal, into which these requests could inject input.
    rules.insert(SYS_ioctl, vec![build_rule(&[(1, Ne, TIOCSTI), (1, Ne, TIOCLINUX)])?]);
    // A filter cannot inspect the flags of `clone3`. glibc falls back to `clone` only on `ENOSYS`.
    let default_action = SeccompAction::Errno(ENOSYS as u32);
    let filter = SeccompFilter::new(rules, default_action, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}
