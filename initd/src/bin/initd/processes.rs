//! Starting and stopping a service's processes, with their cgroup and their output.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use nix::{
    sys::{
        resource::{RLIM_INFINITY, Resource, setrlimit},
        signal::{SigSet, Signal, kill},
        wait::WaitStatus,
    },
    unistd::{Pid, setsid},
};
use outboard_appliance::{
    paths,
    services::{NODE_ARGUMENT, Service},
};

use crate::{kmsg, starvation, supervisor::ProcessControl, threads::spawn_thread};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub struct SystemProcesses(());

impl SystemProcesses {
    /// Sets the resource limits and enables the cgroup controllers that every service inherits.
    pub fn prepare() -> Result<Self> {
        // RDMA pins memory, and a GPU server holds descriptors for many clients.
        setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).context("cannot lift RLIMIT_MEMLOCK")?;
        setrlimit(Resource::RLIMIT_NOFILE, 1 << 16, 1 << 19).context("cannot raise RLIMIT_NOFILE")?;
        for controller in ["+cpu", "+cpuset", "+io", "+memory", "+pids"] {
            if let Err(error) = fs::write(Path::new(CGROUP_ROOT).join("cgroup.subtree_control"), controller) {
                log::warn!("cannot enable the cgroup controller {controller}: {error}");
            }
        }
        Ok(Self(()))
    }
}

fn get_cgroup_path(service: &Service) -> PathBuf {
    let path = Path::new(CGROUP_ROOT).join(&service.name);
    // A cgroup that delegates controllers to its children cannot contain processes.
    if service.kill_main_process_only { path.join("main") } else { path }
}

impl ProcessControl for SystemProcesses {
    fn start(&mut self, service: &Service, node: &str) -> Result<Pid> {
        let (program, arguments) = service.command.split_first().context("the service's command is empty")?;
        fs::create_dir_all(get_cgroup_path(service)).context("cannot create the service's cgroup")?;
        let procs_file = File::options().write(true).open(get_cgroup_path(service).join("cgroup.procs"))?;
        let (output, writer) = io::pipe()?;
        let name = service.name.clone();
        spawn_thread("output", move || Ok(kmsg::forward_output(&name, output)?))?;

        let mut command = Command::new(program);
        command
            .args(arguments.iter().map(|argument| if argument == NODE_ARGUMENT { node } else { argument }))
            .env_clear()
            .envs([("PATH", "/usr/bin:/usr/sbin"), ("NOTIFY_SOCKET", paths::NOTIFY_SOCKET)])
            .envs(service.watchdog_timeout_seconds.map(|seconds| ("WATCHDOG_USEC", format!("{seconds}000000"))))
            .envs(&service.env)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let detach = move || {
            // The cgroup is joined before exec, so nothing that the service forks can start outside it.
            (&procs_file).write_all(b"0")?;
            setsid()?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `detach` makes three async-signal-safe system calls and allocates nothing.
        unsafe { command.pre_exec(detach) };
        let child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        Ok(Pid::from_raw(child.id().cast_signed()))
    }

    fn is_starved(&mut self, pid: Pid) -> bool {
        starvation::is_starved(pid)
    }

    fn terminate(&mut self, pid: Pid) {
        let _ = kill(pid, Signal::SIGTERM);
    }

    fn kill_all(&mut self, service: &Service, main_pid: Option<Pid>) {
        // The main process may have moved itself to another cgroup.
        let _ = main_pid.map(|pid| kill(pid, Signal::SIGKILL));
        if !service.kill_main_process_only
            && let Err(error) = fs::write(get_cgroup_path(service).join("cgroup.kill"), "1")
        {
            log::error!("cannot kill the processes of {}: {error}", service.name);
        }
    }
}

/// Reaps every child that has exited, including orphans. Yields its PID and a description of its exit status.
pub fn reap_children() -> impl Iterator<Item = (Pid, String)> {
    std::iter::from_fn(|| {
        let mut status = 0;
        // nix's waitpid would lose the pid of a child that a real-time signal killed.
        // SAFETY: `status` outlives the call.
        let pid = Pid::from_raw(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) });
        (pid.as_raw() > 0).then(|| match WaitStatus::from_raw(pid, status) {
            Ok(WaitStatus::Exited(_, code)) => (pid, format!("exited with status {code}")),
            Ok(WaitStatus::Signaled(_, signal, _)) => (pid, format!("was killed by {signal}")),
            _ => (pid, format!("was killed by signal {}", libc::WTERMSIG(status))),
        })
    })
}
