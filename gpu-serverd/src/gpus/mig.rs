//! Applies the MIG layouts of the cluster file.
//!
//! A process that has initialized CUDA keeps the GPUs open, and never sees new devices. Layouts are therefore applied
//! only at startup, and the daemon re-executes itself when a pending change becomes possible, or when the
//! NVSwitches become ready. Leases and running programs survive that.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use outboard_config::mig::Layout;
use outboard_config::{ClusterFile, ClusterFileWatcher, Name, Node, Strictness};
use outboard_mig::{Gpu, Outcome, find_desired_profiles, plan_layout, read_gpu, reconcile_layouts};
use outboard_nvml::Nvml;
use tokio::task::spawn_blocking;

use super::inventory::Inventory;
use super::readiness::is_driver_ready;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const SPARE_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The delays before a failed layout is applied again. They are finite, because each attempt restarts the daemon.
const RETRY_DELAYS: [Duration; 4] =
    [Duration::from_secs(2), Duration::from_secs(20), Duration::from_secs(60), Duration::from_secs(300)];
/// Passes `failure_count` to the re-executed daemon.
const FAILURE_COUNT_VARIABLE: &str = "GPU_SERVERD_MIG_FAILURES";

pub struct MigReconciler {
    config: ClusterFileWatcher,
    node_name: Name,
    layouts: Vec<Layout>,
    /// The indices of the GPUs that may differ from their layout, each with the PIDs that last blocked the change.
    pending_gpus: BTreeMap<u32, Vec<u32>>,
    /// The number of consecutive daemon processes in which a layout failed.
    failure_count: usize,
    /// No pending change is attempted before this time.
    next_attempt: Instant,
}

impl MigReconciler {
    /// Applies the layouts of `node` to the GPUs that have none of `leased_uuids`.
    pub fn start(config: ClusterFileWatcher, node: &Node, leased_uuids: &[String]) -> Self {
        reap_inherited_workers();
        let mut reconciler = Self {
            config,
            node_name: node.name.clone(),
            layouts: node.mig.clone(),
            pending_gpus: BTreeMap::new(),
            failure_count: 0,
            next_attempt: Instant::now(),
        };
        if node.mig.is_empty() {
            return reconciler;
        }
        if !is_driver_ready() {
            log::info!("the MIG layouts wait for the NVSwitches");
            reconciler.mark_all_pending();
        } else if let Err(error) = reconciler.apply_layouts(leased_uuids) {
            log::error!("cannot apply the MIG layouts: {error:#}");
            (0..u8::MAX.into()).for_each(|index| reconciler.schedule_retry(index));
        }
        reconciler
    }

    fn mark_all_pending(&mut self) {
        self.pending_gpus = (0..u8::MAX.into()).map(|index| (index, Vec::new())).collect();
    }

    fn schedule_retry(&mut self, gpu_index: u32) {
        let earlier_failures =
            std::env::var(FAILURE_COUNT_VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        if let Some(&delay) = RETRY_DELAYS.get(earlier_failures) {
            (self.failure_count, self.next_attempt) = (earlier_failures + 1, Instant::now() + delay);
            self.pending_gpus.insert(gpu_index, Vec::new());
        }
    }

    fn apply_layouts(&mut self, leased_uuids: &[String]) -> anyhow::Result<()> {
        for (index, outcome) in reconcile_layouts(&Nvml::open()?, &self.layouts, leased_uuids)? {
            match outcome {
                Outcome::Unchanged => {}
                Outcome::Changed => log::info!("applied the new MIG layout to GPU {index}"),
                Outcome::Leased => {
                    log::warn!("GPU {index} keeps its MIG layout until its leases end; see `outboard gpu drain`");
                    self.pending_gpus.insert(index, Vec::new());
                }
                Outcome::InUse(pids) => {
                    log::warn!("GPU {index} keeps its MIG layout until the processes {pids:?} exit");
                    self.pending_gpus.insert(index, pids);
                }
                Outcome::Failed(error) => {
                    log::error!("cannot apply the MIG layout to GPU {index}: {error}");
                    self.schedule_retry(index);
                }
            }
        }
        Ok(outboard_appliance::nvidia::prepare_driver()?)
    }

    /// Re-executes the daemon when the NVSwitches have become ready, or a layout can change. `list_busy_devices`
    /// returns the UUIDs of the devices that have a lease or a client.
    pub async fn watch_layouts(mut self, inventory: Arc<Inventory>, list_busy_devices: impl Fn() -> Vec<String>) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.reload_layouts();
            if inventory.is_waiting_for_fabric() {
                if spawn_blocking(is_driver_ready).await.unwrap_or(false) && self.can_restart() {
                    return self.restart_daemon("because the NVSwitches are ready");
                }
                continue;
            }
            if self.pending_gpus.is_empty() || Instant::now() < self.next_attempt {
                continue;
            }
            let indices: Vec<_> = self.pending_gpus.keys().copied().collect();
            let Ok(gpus) = spawn_blocking(move || read_gpus(&indices)).await else { continue };
            self.pending_gpus.retain(|&index, _| gpus.iter().any(|gpu| gpu.index == index));
            let busy_uuids = list_busy_devices();
            if gpus.iter().any(|gpu| self.poll_pending_change(gpu, &busy_uuids)) && self.can_restart() {
                return self.restart_daemon("to change a MIG layout");
            }
        }
    }

    /// Returns only on failure.
    fn restart_daemon(&self, reason: &str) {
        log::info!("restarting {reason}");
        let (mut arguments, mut command) = (std::env::args_os(), Command::new("/proc/self/exe"));
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        let error = command.env(FAILURE_COUNT_VARIABLE, self.failure_count.to_string()).exec();
        log::error!("cannot re-execute the daemon ({error}); restart gpu-serverd");
    }

    fn reload_layouts(&mut self) {
        let file = self.config.current();
        if let Ok(node) = file.select_gpu_server(Some(self.node_name.as_str()))
            && node.mig != self.layouts
        {
            self.layouts.clone_from(&node.mig);
            (self.failure_count, self.next_attempt) = (0, Instant::now());
            self.mark_all_pending();
        }
    }

    /// The new process would exit if the file on disk were invalid, or lacked this node.
    fn can_restart(&self) -> bool {
        let file = ClusterFile::load_with(&self.config.current().path, Strictness::Lenient);
        file.is_ok_and(|file| file.select_gpu_server(Some(self.node_name.as_str())).is_ok())
    }

    /// Returns whether the layout of `gpu` can change now, and stops tracking a GPU that has no valid change. A process
    /// that did not block the last attempt may be the spare worker, which exits when the daemon restarts.
    fn poll_pending_change(&mut self, gpu: &Gpu, busy_uuids: &[String]) -> bool {
        match find_desired_profiles(&self.layouts, gpu.index).map(|desired| plan_layout(gpu, desired)) {
            Some(Ok(steps)) if !steps.is_empty() => {
                let is_blocked = self.pending_gpus[&gpu.index].iter().any(|pid| gpu.pids.contains(pid));
                return !is_blocked && !gpu.contains_any(busy_uuids);
            }
            Some(Err(error)) => log::error!("cannot apply the MIG layout to GPU {}: {error}", gpu.index),
            _ => {}
        }
        self.pending_gpus.remove(&gpu.index);
        false
    }
}

/// Skips the GPUs that do not exist or cannot be read.
fn read_gpus(indices: &[u32]) -> Vec<Gpu> {
    let Ok(nvml) = Nvml::open() else { return Vec::new() };
    indices.iter().filter_map(|&index| read_gpu(&nvml, index).ok()).collect()
}

/// Workers remain children of this process across a re-exec, and must still be reaped. Waits up to
/// `SPARE_EXIT_TIMEOUT`, so that the spare worker, which exits immediately, has released the GPUs.
fn reap_inherited_workers() {
    let children = procfs::process::Process::myself().and_then(|process| process.task_main_thread()?.children());
    let (alive_sender, all_exited) = mpsc::channel::<()>();
    for pid in children.unwrap_or_default() {
        let alive_sender = alive_sender.clone();
        std::thread::spawn(move || {
            let _ = waitpid(Pid::from_raw(pid.cast_signed()), None);
            drop(alive_sender);
        });
    }
    drop(alive_sender);
    let _ = all_exited.recv_timeout(SPARE_EXIT_TIMEOUT);
}
