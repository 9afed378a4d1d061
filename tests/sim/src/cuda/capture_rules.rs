//! The calls that are illegal during stream capture. Making one invalidates the capture.

use std::cell::Cell;
use std::thread;

use crate::abi::Handle;
use crate::error::*;
use crate::state::*;

pub const CAPTURE_MODE_GLOBAL: u32 = 0;
pub const CAPTURE_MODE_RELAXED: u32 = 2;

thread_local! {
    pub static THREAD_CAPTURE_MODE: Cell<u32> = const { Cell::new(CAPTURE_MODE_GLOBAL) };
}

impl Driver {
    /// Returns the graph that the resolved `stream` is capturing.
    pub fn get_captured_graph(&self, stream: Handle) -> Option<Handle> {
        self.streams[&stream].capture_position.as_ref().map(|position| position.graph)
    }

    /// Invalidates the capture of `graph`, and returns `error`.
    pub fn invalidate_capture(&mut self, graph: Handle, error: Error) -> Error {
        if let Some(capture) = self.captures.get_mut(&graph) {
            capture.is_valid = false;
        }
        error
    }

    /// Invalidates the captures of `graphs`. Returns `error` unless there are none.
    pub fn reject_captures(&mut self, graphs: &[Handle], error: Error) -> Status {
        graphs.iter().for_each(|&graph| _ = self.invalidate_capture(graph, error));
        require(graphs.is_empty(), error)
    }

    fn list_captures(&self, predicate: impl Fn(&Stream) -> bool) -> Vec<Handle> {
        let streams = self.streams.values().filter(|stream| predicate(stream));
        streams.filter_map(|stream| Some(stream.capture_position.as_ref()?.graph)).collect()
    }

    pub fn list_blocking_captures(&self, context: Handle) -> Vec<Handle> {
        self.list_captures(|stream| stream.context == context && stream.is_blocking())
    }

    pub fn reject_stream_capture(&mut self, stream: Handle) -> Status {
        self.reject_captures(self.get_captured_graph(stream).as_slice(), STREAM_CAPTURE_UNSUPPORTED)
    }

    pub fn reject_context_captures(&mut self, context: Handle) -> Status {
        self.reject_captures(&self.list_captures(|stream| stream.context == context), STREAM_CAPTURE_UNSUPPORTED)
    }

    /// The legacy stream cannot wait for a blocking stream whose work is being captured.
    pub fn reject_blocking_captures(&mut self, context: Handle) -> Status {
        self.reject_captures(&self.list_blocking_captures(context), STREAM_CAPTURE_IMPLICIT)
    }

    /// Applies the capture modes to a call, such as an allocation or a wait, that a graph would not replay.
    pub fn check_capture_unsafe_call(&mut self) -> Status {
        let (mode, current_thread) = (THREAD_CAPTURE_MODE.get(), thread::current().id());
        let prohibits_call = |capture: &Capture| match capture.thread == current_thread {
            true => mode != CAPTURE_MODE_RELAXED && capture.mode != CAPTURE_MODE_RELAXED,
            false => mode == CAPTURE_MODE_GLOBAL && capture.mode == CAPTURE_MODE_GLOBAL,
        };
        let graphs: Vec<_> =
            self.captures.iter().filter(|(_, capture)| prohibits_call(capture)).map(|(&graph, _)| graph).collect();
        self.reject_captures(&graphs, STREAM_CAPTURE_UNSUPPORTED)
    }
}
