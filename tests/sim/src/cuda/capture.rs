//! Begins, joins, queries and ends stream captures.

use std::thread;

use super::capture_rules::{CAPTURE_MODE_RELAXED, THREAD_CAPTURE_MODE};
use crate::abi::{Address, Handle, Out};
use crate::error::*;
use crate::state::*;

/// `CUstreamCaptureStatus`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum CaptureStatus {
    None = 0,
    Active = 1,
    Invalidated = 2,
}

impl Driver {
    /// Makes `stream` depend on an event that was captured at `event_position`, which adds it to that capture.
    pub fn join_capture(&mut self, stream: Handle, event_position: CapturePosition) -> Status {
        let graph = event_position.graph;
        require(self.captures.get(&graph).ok_or(CAPTURED_EVENT)?.is_valid, STREAM_CAPTURE_INVALIDATED)?;
        let stream = self.get_stream(stream)?;
        if stream.is_legacy {
            return Err(self.invalidate_capture(graph, STREAM_CAPTURE_IMPLICIT));
        }
        let position = stream.capture_position.get_or_insert_with(|| event_position.clone());
        if position.graph != graph {
            let graphs = [position.graph, graph];
            return self.reject_captures(&graphs, STREAM_CAPTURE_MERGE);
        }
        position.dependencies.extend(event_position.dependencies);
        position.dependencies.sort_unstable();
        position.dependencies.dedup();
        Ok(())
    }

    fn get_capture_status(&mut self, stream: Handle) -> Result<CaptureStatus> {
        let handle = self.resolve_stream(stream)?;
        let stream = &self.streams[&handle];
        require(!stream.is_legacy || self.list_blocking_captures(stream.context).is_empty(), STREAM_CAPTURE_IMPLICIT)?;
        Ok(match self.get_captured_graph(handle) {
            None => CaptureStatus::None,
            Some(graph) if self.captures[&graph].is_valid => CaptureStatus::Active,
            Some(_) => CaptureStatus::Invalidated,
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    let mode = mode.filter(|mode| **mode <= CAPTURE_MODE_RELAXED).ok_or(INVALID_VALUE)?;
    *mode = THREAD_CAPTURE_MODE.replace(*mode);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    require(mode <= CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    let origin_stream = driver.resolve_stream(stream)?;
    require(!driver.get_stream(origin_stream)?.is_legacy, STREAM_CAPTURE_UNSUPPORTED)?;
    require(driver.get_captured_graph(origin_stream).is_none(), ILLEGAL_STATE)?;
    let graph = driver.create_graph();
    driver.get_stream(origin_stream)?.capture_position = Some(CapturePosition { graph, dependencies: Vec::new() });
    driver.captures.insert(graph, Capture { origin_stream, mode, thread: thread::current().id(), is_valid: true });
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Status {
    let mut driver = lock_driver()?;
    let handle = driver.resolve_stream(stream)?;
    let position = driver.get_stream(handle)?.capture_position.clone().ok_or(ILLEGAL_STATE)?;
    let graph = position.graph;
    if driver.captures[&graph].origin_stream != handle {
        return Err(driver.invalidate_capture(graph, STREAM_CAPTURE_UNMATCHED));
    }
    let capture = driver.captures.remove(&graph).ok_or(ILLEGAL_STATE)?;
    for stream in driver.streams.values_mut() {
        stream.capture_position.take_if(|position| position.graph == graph);
    }
    let is_joined = driver.list_leaf_nodes(graph)?.iter().all(|leaf| position.dependencies.contains(leaf));
    let is_allowed_thread = capture.mode == CAPTURE_MODE_RELAXED || capture.thread == thread::current().id();
    let result = require(is_allowed_thread, STREAM_CAPTURE_WRONG_THREAD)
        .and(require(capture.is_valid, STREAM_CAPTURE_INVALIDATED))
        .and(require(is_joined, STREAM_CAPTURE_UNJOINED));
    if result.is_err() {
        driver.destroy_graph(graph);
    }
    out.set_if_non_null(if result.is_ok() { graph } else { 0 });
    result
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<CaptureStatus>) -> Status {
    status.set(lock_driver()?.get_capture_status(stream)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCaptureInfo_v3(
    stream: Handle,
    status: Out<CaptureStatus>,
    id: Out<usize>,
    graph: Out<Handle>,
    dependencies: Out<*const Handle>,
    edge_data: Out<Address>,
    count: Out<usize>,
) -> Status {
    /// Every edge has the default type, whose `CUgraphEdgeData` is eight zero bytes.
    static DEFAULT_EDGE_DATA: [u64; 256] = [0; 256];
    let mut driver = lock_driver()?;
    status.set(driver.get_capture_status(stream)?)?;
    let Some(position) = &driver.get_stream(stream)?.capture_position else { return Ok(()) };
    id.set_if_non_null(position.graph);
    graph.set_if_non_null(position.graph);
    dependencies.set_if_non_null(position.dependencies.as_ptr());
    count.set_if_non_null(position.dependencies.len());
    require(edge_data.is_null() || position.dependencies.len() <= DEFAULT_EDGE_DATA.len(), INVALID_VALUE)?;
    edge_data.set_if_non_null(DEFAULT_EDGE_DATA.as_ptr() as Address);
    Ok(())
}
