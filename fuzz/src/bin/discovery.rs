//! Fuzzes the parser of multicast DNS packets, which any host on a link can send.

#![no_main]

#[path = "../../../lib/net/src/discovery/message.rs"]
#[allow(dead_code, reason = "only the responder reads some fields")]
mod message;

use std::net::Ipv6Addr;

use message::{MdnsMessage, Service, encode_query, encode_response, parse_message};

libfuzzer_sys::fuzz_target!(init: outboard_fuzz::seed_corpus(build_seeds()), |packet: &[u8]| check_input(packet));

fn make_service() -> Service {
    Service { cluster: "lab".parse().unwrap(), node: "gpu1".parse().unwrap(), port: 7471 }
}

fn build_seeds() -> impl Iterator<Item = Vec<u8>> {
    [encode_query(true), encode_query(false), encode_response(&make_service(), Ipv6Addr::LOCALHOST, None)]
        .into_iter()
        .flatten()
}

/// The response to a valid question, or the copy of a valid announcement, must parse to the same service.
fn check_input(packet: &[u8]) {
    let (service, question) = match parse_message(packet) {
        None => return,
        Some(MdnsMessage::Announcement(service)) => (service, None),
        Some(MdnsMessage::Question(question)) => (make_service(), Some(question)),
    };
    let response = encode_response(&service, Ipv6Addr::LOCALHOST, question.as_ref()).unwrap();
    assert_eq!(parse_message(&response), Some(MdnsMessage::Announcement(service)));
}
