//! The TCP transport. One socket replicates the rings, and each bulk channel has its own socket.
//!
//! Each side acknowledges its read position on the control socket, so that the peer can reuse its ring. These few
//! records never fill a socket buffer, so a reader never blocks on sending one.

use std::{
    ops::Range,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Relaxed, Release},
        },
    },
};

use crate::{
    bulk::stream::reject_request,
    error::LinkError,
    record::{EncryptedStream, MAX_RECORD_BYTES, RecordReader, RecordWriter},
    ring::{CAPACITY, RingWriter},
    transport::{Transport, TransportReceiver, TransportSender, TransportSetup},
};

/// A reader sends an acknowledgement each time it has read this many bytes.
const ACK_INTERVAL_BYTES: usize = CAPACITY / 4;

/// Returns a transport without bulk channels, and the streams for those channels.
fn build_transport(setup: TransportSetup) -> Result<(Transport, Vec<EncryptedStream>), LinkError> {
    let mut streams = setup.streams.into_iter();
    let messages = streams.next().ok_or(LinkError::Malformed("too few sockets"))?;
    let sender = Box::new(TcpSender {
        segments: messages.writer,
        acks: setup.control.reader,
        send_position: setup.send_position,
        acked_position: setup.rings.acked_position.clone(),
    });
    let receiver = Box::new(TcpReceiver { segments: messages.reader, acks: setup.control.writer, last_ack: 0 });
    Ok((Transport { sender, receiver, bulk_channels: Vec::new(), registry: None }, streams.collect()))
}

pub(crate) fn build_client_transport(setup: TransportSetup) -> Result<Transport, LinkError> {
    let (transport, streams) = build_transport(setup)?;
    Ok(Transport { bulk_channels: streams.into_iter().map(|stream| Box::new(stream) as _).collect(), ..transport })
}

/// # Safety
/// All of `arena` stays mapped, and the client may read and write it.
pub(crate) unsafe fn build_worker_transport(
    setup: TransportSetup,
    arena: &Range<usize>,
) -> Result<Transport, LinkError> {
    let resources = setup.resources;
    let (transport, streams) = build_transport(setup)?;
    for stream in streams {
        // SAFETY: guaranteed by the caller.
        unsafe { resources.serve_channel(stream, arena, reject_request) }?;
    }
    Ok(transport)
}

struct TcpSender {
    segments: RecordWriter,
    acks: RecordReader,
    send_position: usize,
    acked_position: Arc<AtomicUsize>,
}

impl TransportSender for TcpSender {
    fn max_segment_len(&self) -> usize {
        MAX_RECORD_BYTES
    }

    fn send_segment(&mut self, segment: &[u8]) -> Result<(), LinkError> {
        self.segments.send(segment)?;
        self.send_position += segment.len();
        // Reading acknowledgements before the ring is full keeps that system call off the threads that post calls.
        while self.send_position - self.acked_position.load(Relaxed) > CAPACITY / 2
            && self.acks.poll_record_len()?.is_some()
        {
            self.wait_for_ack()?;
        }
        Ok(())
    }

    fn wait_for_ack(&mut self) -> Result<(), LinkError> {
        let mut ack = [0; _];
        self.acks.receive(&mut ack)?;
        let position = usize::from_le_bytes(ack);
        if position > self.send_position {
            return Err(LinkError::Malformed("an invalid ring position"));
        }
        self.acked_position.fetch_max(position, Release);
        Ok(())
    }
}

struct TcpReceiver {
    segments: RecordReader,
    acks: RecordWriter,
    last_ack: usize,
}

impl TransportReceiver for TcpReceiver {
    fn poll_receive(&mut self, ring: &mut RingWriter) -> Result<bool, LinkError> {
        let Some(len) = self.segments.poll_record_len()? else { return Ok(false) };
        ring.append_segment(len, |segment| self.segments.receive(segment)).map(|()| true)
    }

    fn acknowledge(&mut self, position: usize, _: &mut RingWriter) -> Result<(), LinkError> {
        if position - self.last_ack >= ACK_INTERVAL_BYTES {
            self.last_ack = position;
            self.acks.send(&position.to_le_bytes())?;
        }
        Ok(())
    }

    fn arm_notification(&mut self) -> Result<Box<dyn AsFd>, LinkError> {
        Ok(Box::new(self.segments.socket().clone()))
    }
}
