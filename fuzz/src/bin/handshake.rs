//! Fuzzes the handshake and lease messages that a client and a server exchange inside TLS.

#![no_main]

use outboard_protocol::{
    LinkKind, MessageHeader, Refusal, Response, Secret, decode, encode,
    handshake::{ClientHello, OpenRequest, OpenResponse, TransportRequest},
    lease::{AcquireResponse, DeviceRequest, Holder, LeaseRequest, Request, ServerStatus},
    rdma::Route,
};
use serde::{Serialize, de::DeserializeOwned};
use zerocopy::FromBytes;

libfuzzer_sys::fuzz_target!(init: outboard_fuzz::seed_corpus(build_seeds()), |bytes: &[u8]| check_input(bytes));

fn build_seeds() -> Vec<Vec<u8>> {
    let environment = [("CUDA_VISIBLE_DEVICES".into(), "0".into())].into();
    let holder = Holder::from_name("job").unwrap();
    let devices = vec![(0, DeviceRequest::Whole), (1, DeviceRequest::Share { memory: 1 << 30 })];
    let request = LeaseRequest { devices, device_count: 2, ..LeaseRequest::new(holder, Vec::new(), 40) };
    let status = ServerStatus { gpus: vec![Default::default()], ..Default::default() };
    vec![
        encode(&Request::Acquire(request)),
        encode(&Response::Ok(AcquireResponse::Full(status))),
        encode(&ClientHello::Open(OpenRequest { environment, ..OpenRequest::default() })),
        encode(&ClientHello::Join { token: Secret::from([7; 32]) }),
        encode(&ClientHello::Version),
        encode(&TransportRequest::Start(LinkKind::Tcp)),
        encode(&TransportRequest::Rdma(Vec::new())),
        encode(&Response::<()>::Err(Refusal::new(100, "no"))),
    ]
}

fn check_input(bytes: &[u8]) {
    let Ok((header, body)) = MessageHeader::read_from_prefix(bytes) else { return };
    // The body is decoded even if the header is invalid, because few mutations keep its length correct.
    assert!(header.validate().unwrap_or(0) <= 64 << 10);
    if let Some(ClientHello::Open(request)) = check_round_trip(body) {
        assert!(!request.window.addresses().is_empty());
    }
    if let Some(Request::Acquire(request)) = check_round_trip(body) {
        let _ = request.validate();
    }
    if let Some(Ok(AcquireResponse::Full(status))) = check_round_trip::<Response<_>>(body) {
        assert!(status.gpus.iter().all(|gpu| gpu.free_bytes() <= gpu.memory));
    }
    check_round_trip::<TransportRequest>(body);
    check_round_trip::<Response<OpenResponse>>(body);
    check_round_trip::<Response<Route>>(body);
}

/// If `body` is a valid `T`, asserts that its encoding is stable, and returns it.
fn check_round_trip<T: Serialize + DeserializeOwned>(body: &[u8]) -> Option<T> {
    let message: T = decode(body).ok()?;
    let encoded = encode(&message);
    assert_eq!(encode(&decode::<T>(&encoded[size_of::<MessageHeader>()..]).unwrap()), encoded);
    Some(message)
}
