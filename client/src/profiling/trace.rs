//! Appends this process's events to the file of `outboard run --trace`, in Chrome's JSON trace format.
//!
//! Each event is one line that ends with a comma, so that several processes can share the file. `outboard run` opens and
//! closes the array.

use std::{
    ffi::CStr,
    fmt::{self, Display, Write as _},
    io::{self, Write},
    time::Duration,
};

use cpp_demangle::{DemangleOptions, Symbol};
use outboard_calls::{
    Class,
    activity::{self, Record, kind},
    table,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;

use crate::{profiling::advice::WaitSummary, state::timeline::Span};

/// One bit for each kind of record that a trace shows.
pub const TRACED_KINDS: u64 =
    1 << kind::CONCURRENT_KERNEL | 1 << kind::MEMCPY | 1 << kind::PEER_MEMCPY | 1 << kind::MEMSET;
/// The track of a stream is numbered from here, which is above Linux's largest thread ID.
const FIRST_STREAM_TRACK: u32 = 1 << 24;
const COPY_BYTES_OFFSET: usize = 8;
/// By `CUpti_ActivityMemcpyKind`.
const COPY_NAMES: [&str; 3] = ["copy", "copy to GPU", "copy from GPU"];

/// Displays nanoseconds as microseconds.
struct Microseconds(u64);

impl Display for Microseconds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

pub struct TraceWriter<W> {
    output: W,
    process_id: u32,
    text: String,
    /// Each kernel's name as a JSON string, by the address of its mangled name.
    kernel_names: FxHashMap<usize, String>,
    named_tracks: FxHashSet<u32>,
    kernel_count: u64,
    waits: WaitSummary,
}

fn demangle_name(mangled: &CStr) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let demangled = Symbol::new(mangled.to_bytes()).ok().and_then(|symbol| symbol.demangle_with_options(&options).ok());
    demangled.unwrap_or_else(|| mangled.to_string_lossy().into())
}

impl<W: Write> TraceWriter<W> {
    pub fn new(output: W, process_id: u32, process_name: &str) -> Self {
        let text = format!(
            "{},\n",
            json!({"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": process_name}})
        );
        let (kernel_names, named_tracks, waits) = Default::default();
        Self { output, process_id, text, kernel_names, named_tracks, kernel_count: 0, waits }
    }

    /// Starts an event, up to its name.
    fn start_event(&mut self, category: &str, track: u32, start: u64, end: u64) {
        let (pid, duration, start) = (self.process_id, Microseconds(end.saturating_sub(start)), Microseconds(start));
        let _ = write!(
            self.text,
            r#"{{"ph":"X","cat":"{category}","pid":{pid},"tid":{track},"ts":{start},"dur":{duration},"#
        );
    }

    /// Adds the end of the arrow from a call to its work on the GPU that `direction` names.
    fn add_flow(&mut self, direction: &str, correlation_id: u32) {
        let _ = write!(self.text, r#""{direction}":true,"bind_id":"0x{:x}{correlation_id:08x}","#, self.process_id);
    }

    pub fn add_span(&mut self, span: &Span) {
        let Some(info) = table::find_call(span.call_id) else { return };
        self.start_event(if span.is_wait { "wait" } else { "call" }, span.thread_id, span.start, span.end);
        if span.is_wait {
            self.waits.add_wait(info.symbol(), Duration::from_nanos(span.end - span.start));
        } else if info.class == Class::posted {
            self.add_flow("flow_out", span.correlation_id);
        }
        let _ = writeln!(self.text, r#""name":"{}"}},"#, if span.is_wait { "wait for reply" } else { info.symbol() });
    }

    /// # Safety
    /// The name in a kernel's record is the address of a string.
    pub unsafe fn add_gpu_record(&mut self, record: &Record) {
        let Some(layout) = activity::find_layout(record.kind()).filter(|_| TRACED_KINDS >> record.kind() & 1 == 1)
        else {
            return;
        };
        let [start, end] = [0, 1].map(|index| record.get(layout.timestamps[index]));
        // The work had not finished when the program exited.
        if start == 0 || end == 0 {
            return;
        }
        // The stream's ID follows the context's.
        let [device, stream] = [layout.devices[0], layout.contexts[0] + 4].map(|offset| record.get::<u32>(offset));
        let track = FIRST_STREAM_TRACK * (1 + device) + stream % FIRST_STREAM_TRACK;
        if self.named_tracks.insert(track) {
            let name = format!("GPU {device}, stream {stream}");
            let event =
                json!({"ph": "M", "name": "thread_name", "pid": self.process_id, "tid": track, "args": {"name": name}});
            let _ = writeln!(self.text, "{event},");
        }
        self.start_event(if layout.kernel_name.is_some() { "kernel" } else { "memory" }, track, start, end);
        self.add_flow("flow_in", record.get(layout.correlation_id));
        if let Some(address) = layout.kernel_name.map(|offset| record.get(offset)) {
            let quote_name = || {
                json!(if address == 0 { "kernel".into() } else { demangle_name(CStr::from_ptr(address as _)) })
                    .to_string()
            };
            let _ = writeln!(self.text, r#""name":{}}},"#, self.kernel_names.entry(address).or_insert_with(quote_name));
            self.kernel_count += 1;
        } else {
            let copy_name = COPY_NAMES.get(usize::from(record.get::<u8>(4))).unwrap_or(&COPY_NAMES[0]);
            let name = if record.kind() == kind::MEMSET { "memset" } else { copy_name };
            let _ = writeln!(
                self.text,
                r#""name":"{name}","args":{{"bytes":{}}}}},"#,
                record.get::<u64>(COPY_BYTES_OFFSET)
            );
        }
    }

    /// Appends the events that have been added, in one write.
    pub fn flush(&mut self) -> io::Result<()> {
        self.output.write_all(std::mem::take(&mut self.text).as_bytes())
    }

    pub fn format_summary(&self) -> String {
        format!(
            "outboard: trace of process {}, with {} kernels\n{}",
            self.process_id,
            self.kernel_count,
            self.waits.format_table()
        )
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::{Call, table::cuLaunchKernel};
    use serde_json::Value;
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn kernel_is_linked_to_its_launch() {
        let mut writer = TraceWriter::new(Vec::new(), 9, "a \"quoted\" name");
        let call_id = cuLaunchKernel::INFO.id;
        writer.add_span(&Span { call_id, is_wait: false, thread_id: 10, correlation_id: 5, start: 1500, end: 2000 });
        let mut words = [0u64; 14];
        words[..4].copy_from_slice(&[kind::CONCURRENT_KERNEL.into(), 0, 3000, 4001]);
        (words[11], words[13]) = (5 << 32, c"_Z5saxpyfPf".as_ptr() as u64);
        // SAFETY: the name is a literal.
        unsafe { writer.add_gpu_record(&Record(words.as_mut_bytes())) };
        writer.flush().unwrap();
        let events: Vec<Value> = serde_json::from_slice(&[b"[", &writer.output[..], b"0]"].concat()).unwrap();
        let (launch, kernel) = (&events[1], &events[3]);
        assert_eq!((&launch["ts"], &kernel["name"], &kernel["dur"]), (&json!(1.5), &json!("saxpy"), &json!(1.001)));
        assert_eq!([&launch["bind_id"], &kernel["bind_id"]], ["0x900000005"; 2]);
    }
}
