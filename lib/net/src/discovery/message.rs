//! Encodes and parses a node's DNS-SD records (RFC 6763) in multicast DNS messages (RFC 6762).

use std::net::Ipv6Addr;

use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::rdata::{AAAA, PTR, SRV, TXT};
use hickory_proto::rr::{self, DNSClass, RData, Record, RecordType};
use outboard_config::Name;

const SERVICE: [&str; 3] = ["_outboard", "_tcp", "local"];
/// The class IN with its top bit set. The bit requests a unicast response in a query, and is the cache-flush bit in a
/// record.
const IN_FLAGGED: DNSClass = DNSClass::Unknown(0x8001);
const TTL: u32 = 120;
/// The TTL for a one-shot resolver, which receives no later announcements.
const ONE_SHOT_TTL: u32 = 10;

/// The contents of a node's announcement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub cluster: Name,
    pub node: Name,
    /// The port of the node's gateway.
    pub port: u16,
}

#[derive(Debug, PartialEq)]
pub(super) enum MdnsMessage {
    Question(Question),
    Announcement(Service),
}

#[derive(Debug, PartialEq)]
pub(super) struct Question {
    id: u16,
    pub requests_unicast: bool,
}

fn build_name<'a>(labels: impl IntoIterator<Item = &'a str>) -> Option<rr::Name> {
    rr::Name::from_labels(labels.into_iter().map(str::as_bytes)).ok()
}

pub(super) fn encode_query(requests_unicast: bool) -> Option<Vec<u8>> {
    let mut message = Message::new(0, MessageType::Query, OpCode::Query);
    message.queries.push(Query::query(build_name(SERVICE)?, RecordType::PTR));
    message.queries[0].query_class = if requests_unicast { IN_FLAGGED } else { DNSClass::IN };
    message.to_vec().ok()
}

/// Encodes an announcement. `one_shot` is the query of a legacy resolver such as `dig`, which needs the question
/// repeated and does not understand the cache-flush bit.
pub(super) fn encode_response(service: &Service, address: Ipv6Addr, one_shot: Option<&Question>) -> Option<Vec<u8>> {
    let Service { cluster, node, port } = service;
    let instance = build_name([node.as_str()].into_iter().chain(SERVICE))?;
    // NODE.local could collide with another machine's name.
    let host = build_name([node.as_str(), cluster.as_str(), "outboard", "local"])?;
    let (ttl, unique_class) = if one_shot.is_some() { (ONE_SHOT_TTL, DNSClass::IN) } else { (TTL, IN_FLAGGED) };
    let record = |name: &rr::Name, class, data| {
        let mut record = Record::from_rdata(name.clone(), ttl, data);
        record.dns_class = class;
        record
    };
    let keys = ["txtvers=1".to_owned(), format!("cluster={cluster}")];
    let mut message = Message::response(one_shot.map_or(0, |question| question.id), OpCode::Query);
    message.metadata.authoritative = true;
    message.queries.extend(one_shot.and(build_name(SERVICE)).map(|name| Query::query(name, RecordType::PTR)));
    message.answers = vec![
        record(&build_name(SERVICE)?, DNSClass::IN, RData::PTR(PTR(instance.clone()))),
        record(&instance, unique_class, RData::SRV(SRV::new(0, 0, *port, host.clone()))),
        record(&instance, unique_class, RData::TXT(TXT::try_new(keys.into_iter().map(String::into_bytes)).ok()?)),
        record(&host, unique_class, RData::AAAA(AAAA(address))),
    ];
    message.to_vec().ok()
}

/// Parses a query for this service or an announcement. Address records are ignored: a node is dialed only at the
/// packet's source address, so that nobody can direct the cluster at a third party.
pub(super) fn parse_message(packet: &[u8]) -> Option<MdnsMessage> {
    let (message, service) = (Message::from_vec(packet).ok()?, build_name(SERVICE)?);
    if message.metadata.message_type == MessageType::Query {
        let is_service_query =
            |query: &&Query| query.name == service && matches!(query.query_type, RecordType::PTR | RecordType::ANY);
        let requests_unicast = message.queries.iter().find(is_service_query)?.query_class == IN_FLAGGED;
        return Some(MdnsMessage::Question(Question { id: message.metadata.id, requests_unicast }));
    }
    let parse = |bytes: &[u8]| str::from_utf8(bytes).ok()?.parse().ok();
    let (instance, port) = message.all_sections().find_map(|record| match &record.data {
        RData::SRV(srv) if record.ttl > 0 && record.name.base_name() == service => Some((&record.name, srv.port)),
        _ => None,
    })?;
    let cluster = message.all_sections().find_map(|record| match &record.data {
        RData::TXT(txt) if record.name == *instance => {
            txt.txt_data.iter().find_map(|entry| entry.strip_prefix(b"cluster="))
        }
        _ => None,
    })?;
    Some(MdnsMessage::Announcement(Service { cluster: parse(cluster)?, node: parse(instance.iter().next()?)?, port }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn query_encoding_follows_rfc_1035() {
        let expected = b"\0\0\0\0\0\x01\0\0\0\0\0\0\x09_outboard\x04_tcp\x05local\0\0\x0c\x80\x01";
        assert_eq!(encode_query(true).unwrap(), expected);
        for requests_unicast in [true, false] {
            assert_eq!(
                parse_message(&encode_query(requests_unicast).unwrap()),
                Some(MdnsMessage::Question(Question { id: 0, requests_unicast }))
            );
        }
    }

    #[test]
    fn announcements_round_trip_without_panics() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..200 {
            let mut name = || (0..rng.usize(1..=63)).map(|_| rng.lowercase()).collect::<String>().parse().unwrap();
            let service = Service { cluster: name(), node: name(), port: rng.u16(..) };
            let one_shot = rng.bool().then_some(&Question { id: 7, requests_unicast: false });
            let mut packet = encode_response(&service, rng.u128(..).into(), one_shot).unwrap();
            assert_eq!(packet[..4], [0, if one_shot.is_some() { 7 } else { 0 }, 0x84, 0]);
            assert_eq!(parse_message(&packet), Some(MdnsMessage::Announcement(service)));
            assert_eq!(parse_message(&packet[..rng.usize(..packet.len())]), None);
            for _ in 0..20 {
                let index = rng.usize(..packet.len());
                packet[index] = rng.u8(..);
                parse_message(&packet);
            }
        }
    }
}
