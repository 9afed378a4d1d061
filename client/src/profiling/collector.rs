//! Collects the GPU's activity from the workers, for the application's buffers and for the trace file.

use std::{fs::File, io::Write, path::Path, sync::OnceLock, time::Duration};

use outboard_calls::{Call, Stream, activity, table::outboardTakeActivity};
use parking_lot::Mutex;

use crate::{
    call::call_context::CallContext,
    error::{CuptiError, CuptiResult},
    profiling::{
        activity::ActivityBuffers,
        library::CuptiLibrary,
        remote_cupti::{self, Argument, RemoteCupti},
        trace::{TRACED_KINDS, TraceWriter},
    },
    state::thread::ThreadState,
};

const COLLECTION_INTERVAL: Duration = Duration::from_millis(250);
/// Without a flush, the application receives records once there are this many bytes of them.
const DELIVERY_THRESHOLD_BYTES: usize = 4 << 20;
/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`: also return the records that are incomplete.
const FLUSH_FORCED: u32 = 1;

#[derive(Default)]
pub struct Collector {
    pub library: OnceLock<CuptiLibrary>,
    pub buffers: ActivityBuffers,
    /// By worker index.
    remotes: OnceLock<CuptiResult<Vec<RemoteCupti>>>,
    /// One bit for each kind that is enabled in the workers.
    remote_kinds: Mutex<u64>,
    /// Locked during a collection.
    trace: Mutex<Option<TraceWriter<File>>>,
    thread_started: OnceLock<()>,
}

impl Collector {
    /// Returns the CUPTI of each worker, by worker index. The first call loads them.
    pub fn load_remotes(&self, cx: &CallContext) -> CuptiResult<&[RemoteCupti]> {
        let path = &self.library.get().ok_or(CuptiError::NOT_INITIALIZED)?.path;
        let load_all = || {
            let image = std::fs::read(path).map_err(|error| {
                log::error!("cannot read {} to send it to the GPU server: {error}", path.display());
                CuptiError::NOT_INITIALIZED
            })?;
            let remotes =
                cx.workers.connections.iter().map(|&worker| RemoteCupti::load(&cx.with_worker(worker), &image));
            remotes.collect::<CuptiResult<_>>().inspect_err(|error| {
                log::error!(
                    "the GPU server cannot run {} (CUPTI error {}); read gpu-serverd's log there",
                    path.display(),
                    error.0
                );
            })
        };
        self.remotes.get_or_init(load_all).as_deref().map_err(|&error| error)
    }

    /// Like [`Self::load_remotes`], with the context of each worker.
    pub fn get_remotes<'a>(&self, cx: &CallContext<'a>) -> CuptiResult<Vec<(CallContext<'a>, &RemoteCupti)>> {
        let contexts = cx.workers.connections.iter().map(|&worker| cx.with_worker(worker));
        Ok(contexts.zip(self.load_remotes(cx)?).collect())
    }

    /// Like [`Self::get_remotes`], but loads nothing.
    pub fn list_loaded_remotes<'a>(&self, cx: &CallContext<'a>) -> Vec<(CallContext<'a>, &RemoteCupti)> {
        self.remotes.get().and_then(|_| self.get_remotes(cx).ok()).unwrap_or_default()
    }

    /// Enables in the workers exactly the kinds that the application or the trace needs.
    pub fn update_remote_kinds(&'static self, cx: &CallContext) -> CuptiResult {
        self.start_thread(cx);
        let mut remote_kinds = self.remote_kinds.lock();
        let needed_kinds =
            self.buffers.enabled_kinds() | if cx.workers.process.timeline.is_enabled() { TRACED_KINDS } else { 0 };
        for kind in (0..u64::BITS).filter(|&kind| activity::find_layout(kind).is_some()) {
            if (needed_kinds ^ *remote_kinds) >> kind & 1 == 1 {
                let name = if needed_kinds >> kind & 1 == 1 { c"cuptiActivityEnable" } else { c"cuptiActivityDisable" };
                for (cx, remote) in self.get_remotes(cx)? {
                    remote_cupti::call_function(&cx, name, [Argument::Value(kind as usize)])?;
                    remote.set_correlation(&cx, *remote_kinds ^ 1 << kind != 0)?;
                }
                *remote_kinds ^= 1 << kind;
            }
        }
        Ok(())
    }

    fn start_thread(&'static self, cx: &CallContext) {
        let workers = cx.workers;
        let collect_periodically = move || {
            let thread = ThreadState::default();
            let cx = CallContext::new(&thread, workers, outboardTakeActivity::INFO.id, Stream::LEGACY);
            loop {
                std::thread::sleep(COLLECTION_INTERVAL);
                if *self.remote_kinds.lock() != 0 || workers.process.timeline.is_enabled() {
                    // As natively, CUPTI is flushed only when the application asks, so this takes the full buffers.
                    // The application's next call reports a lost connection.
                    let _ = self.collect(&cx, None);
                }
                if self.buffers.is_anything_enabled() && self.buffers.pending_bytes() >= DELIVERY_THRESHOLD_BYTES {
                    self.buffers.deliver_records();
                }
            }
        };
        self.thread_started.get_or_init(|| {
            if let Err(error) = outboard_link::spawn_thread("outboard-trace", collect_periodically) {
                log::warn!("cannot start a thread, so activity records accumulate until the next flush: {error}");
            }
        });
    }

    /// Flushes the workers if there are `flush_flags`, queues their records for the application, and extends the trace file.
    pub fn collect(&self, cx: &CallContext, flush_flags: Option<u32>) -> CuptiResult {
        let mut trace = self.trace.lock();
        let result = self.list_loaded_remotes(cx).into_iter().try_for_each(|(cx, remote)| {
            let mut records = remote.take_records(&cx, flush_flags)?;
            self.buffers.add_gpu_records(&mut records);
            if let Some(trace) = &mut *trace {
                // SAFETY: `take_records` has copied the names.
                activity::iter_records(&mut records).for_each(|record| unsafe { trace.add_gpu_record(&record) });
            }
            Ok(())
        });
        let spans = cx.workers.process.timeline.take_spans();
        if let Some(writer) = &mut *trace {
            spans.iter().for_each(|span| writer.add_span(span));
            if let Err(error) = writer.flush() {
                log::error!("cannot write to the trace file, so the trace ends here: {error}");
                *trace = None;
            }
        }
        result
    }

    /// Starts appending to the trace file at `path`.
    pub fn start_trace(&'static self, cx: &CallContext, path: &Path) {
        let name = std::env::args_os().next().unwrap_or_default();
        match File::options().append(true).open(path) {
            Ok(file) => *self.trace.lock() = Some(TraceWriter::new(file, std::process::id(), &name.to_string_lossy())),
            Err(error) => return log::error!("cannot open the trace file {}: {error}", path.display()),
        }
        cx.workers.process.timeline.enable();
        match self.update_remote_kinds(cx) {
            Err(_) if self.library.get().is_none() => log::warn!(
                "the trace will have no kernels or copies, because libcupti.so was not found; install the CUDA toolkit or \
                 the nvidia-cuda-cupti package, and add its directory to LD_LIBRARY_PATH"
            ),
            Err(CuptiError(code)) => {
                log::warn!("the trace will have no kernels or copies, because CUPTI failed with error {code}")
            }
            Ok(()) => {}
        }
    }

    /// Writes the remaining events, and prints the summary.
    pub fn finish_trace(&self, cx: &CallContext) {
        let _ = self.collect(cx, Some(FLUSH_FORCED));
        if let Some(writer) = self.trace.lock().take() {
            let _ = std::io::stderr().write_all(writer.format_summary().as_bytes());
        }
    }
}
