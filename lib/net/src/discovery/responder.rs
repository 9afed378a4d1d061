//! The multicast DNS responder and querier.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use futures_util::StreamExt;
use outboard_config::Name;
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::message::{self, MdnsMessage, Service};
use crate::state::{InterfaceKind, State};

const PORT: u16 = 5353;
const GROUP: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xfb);
/// The minimum interval between two multicast responses on a link, and the initial interval between two queries.
const MIN_SEND_INTERVAL: Duration = Duration::from_secs(1);
const MAX_QUERY_INTERVAL: Duration = Duration::from_secs(60);
const ANNOUNCEMENT_COUNT: u8 = 2;
/// When the set of known neighbors reaches this size, it is cleared.
const MAX_NEIGHBORS: usize = 4096;

/// The link-local address of each link that is up, by its index.
pub type Links = BTreeMap<u32, Ipv6Addr>;

/// Returns the links on which to discover nodes.
pub fn find_discoverable_links(state: &State) -> Links {
    let usable = state.interfaces.iter().filter(|interface| {
        interface.carrier && !matches!(interface.kind, InterfaceKind::Loopback | InterfaceKind::Other)
    });
    let link_local = |net: &ipnet::IpNet| match net.addr() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Some(ip),
        _ => None,
    };
    usable
        .filter_map(|interface| Some((interface.index, interface.automatic_addresses.iter().find_map(link_local)?)))
        .collect()
}

/// The timers of one link.
struct LinkTimers {
    address: Ipv6Addr,
    next_query_at: Instant,
    query_interval: Duration,
    next_response_at: Instant,
    pending_responses: u8,
}

struct Responder {
    service: Service,
    socket: UdpSocket,
    links: BTreeMap<u32, LinkTimers>,
    /// The neighbors that have announced themselves or been queried.
    known_neighbors: BTreeSet<(u32, Ipv6Addr)>,
}

/// Announces `service` on each of `links` as it comes up, and calls `on_discovered` for each announcement from another
/// node of the cluster.
pub async fn run(
    service: Service,
    mut links: watch::Receiver<Links>,
    on_discovered: impl Fn(Name, SocketAddr),
) -> io::Result<Infallible> {
    let (listener, _keep_open, mut neighbor_events) = rtnetlink::new_multicast_connection(&[MulticastGroup::Neigh])?;
    let mut listener = std::pin::pin!(listener);
    let mut responder =
        Responder { service, socket: open_socket()?, links: BTreeMap::new(), known_neighbors: BTreeSet::new() };
    // RFC 6762 allows no larger message.
    let mut buffer = vec![0; 9000];
    links.mark_changed();
    loop {
        let deadline = responder.process_timers();
        tokio::select! {
            Ok(()) = links.changed() => responder.update_links(&links.borrow()),
            Some((event, _)) = neighbor_events.next() => responder.query_new_neighbor(event),
            received = responder.socket.recv_from(&mut buffer) => {
                if let (length, SocketAddr::V6(source)) = received?
                    && let Some(node) = responder.handle_packet(&buffer[..length], source)
                {
                    on_discovered(node.node, SocketAddrV6::new(*source.ip(), node.port, 0, source.scope_id()).into());
                }
            }
            () = sleep_until(deadline) => {}
            () = &mut listener => return Err(io::Error::other("the netlink stream of neighbor events has ended")),
        }
    }
}

fn open_socket() -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV6, Type::DGRAM.nonblocking(), None)?;
    socket.set_only_v6(true)?;
    socket.set_reuse_address(true)?;
    socket.set_multicast_loop_v6(false)?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_unicast_hops_v6(255)?;
    socket.bind(&SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, PORT, 0, 0).into())?;
    UdpSocket::from_std(socket.into())
}

/// Returns a random delay, so that the nodes on a link do not all send at the same time.
fn random_jitter() -> Duration {
    Duration::from_millis(fastrand::u64(20..=120))
}

/// Errors are only logged: a link may be down or congested, and every message is repeated later.
fn send_packet(socket: &UdpSocket, packet: Option<Vec<u8>>, destination: SocketAddrV6) {
    if let Some(Err(error)) = packet.map(|packet| socket2::SockRef::from(socket).send_to(&packet, &destination.into()))
    {
        log::debug!("cannot send to {destination}: {error}");
    }
}

impl Responder {
    fn update_links(&mut self, links: &Links) {
        for (index, _) in self.links.extract_if(.., |index, link| links.get(index) != Some(&link.address)) {
            // This fails only if the interface was removed, which also ends the membership.
            let _ = self.socket.leave_multicast_v6(&GROUP, index);
            self.known_neighbors.retain(|(link, _)| *link != index);
        }
        for (&index, &address) in links {
            self.links.entry(index).or_insert_with(|| {
                if let Err(error) = self.socket.join_multicast_v6(&GROUP, index) {
                    log::warn!("cannot listen for other nodes on interface {index}: {error}");
                }
                let first_send_at = Instant::now() + random_jitter();
                LinkTimers {
                    address,
                    next_query_at: first_send_at,
                    query_interval: MIN_SEND_INTERVAL,
                    next_response_at: first_send_at,
                    pending_responses: ANNOUNCEMENT_COUNT,
                }
            });
        }
    }

    /// Sends the queries and responses that are due, and returns the next deadline.
    fn process_timers(&mut self) -> Instant {
        let now = Instant::now();
        let mut deadline = now + MAX_QUERY_INTERVAL;
        for (&index, link) in &mut self.links {
            let group_address = SocketAddrV6::new(GROUP, PORT, 0, index);
            if link.pending_responses > 0 && link.next_response_at <= now {
                send_packet(&self.socket, message::encode_response(&self.service, link.address, None), group_address);
                (link.pending_responses, link.next_response_at) = (link.pending_responses - 1, now + MIN_SEND_INTERVAL);
            }
            if link.next_query_at <= now {
                send_packet(&self.socket, message::encode_query(false), group_address);
                (link.next_query_at, link.query_interval) =
                    (now + link.query_interval + random_jitter(), MAX_QUERY_INTERVAL.min(link.query_interval * 4));
            }
            deadline = deadline.min(if link.pending_responses > 0 {
                link.next_response_at.min(link.next_query_at)
            } else {
                link.next_query_at
            });
        }
        deadline
    }

    /// Responds to a query, or returns the node that `packet` announces.
    fn handle_packet(&mut self, packet: &[u8], source: SocketAddrV6) -> Option<Service> {
        // Only a link-local sender has a scope ID, and routers do not forward its packets.
        let link = self.links.get_mut(&source.scope_id())?;
        match message::parse_message(packet)? {
            MdnsMessage::Announcement(node) => {
                self.insert_neighbor(source);
                return (node.cluster == self.service.cluster && node.node != self.service.node).then_some(node);
            }
            MdnsMessage::Question(question) if question.requests_unicast || source.port() != PORT => {
                let one_shot = (source.port() != PORT).then_some(&question);
                send_packet(&self.socket, message::encode_response(&self.service, link.address, one_shot), source);
            }
            MdnsMessage::Question(_) => {
                let now = Instant::now();
                if link.pending_responses == 0 {
                    (link.pending_responses, link.next_response_at) =
                        (1, link.next_response_at.max(now + random_jitter()));
                }
                // Responses are multicast, so one node's periodic query replaces those of the others.
                if link.query_interval == MAX_QUERY_INTERVAL {
                    link.next_query_at = now + MAX_QUERY_INTERVAL + random_jitter();
                }
            }
        }
        None
    }

    /// Queries a new neighbor by unicast, which finds it where a switch forwards neighbor discovery but not the mDNS
    /// group.
    fn query_new_neighbor(&mut self, event: NetlinkMessage<RouteNetlinkMessage>) {
        let NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNeighbour(neighbor)) = event.payload else { return };
        let index = neighbor.header.ifindex;
        for attribute in neighbor.attributes {
            let NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) = attribute else { continue };
            let destination = SocketAddrV6::new(ip, PORT, 0, index);
            if neighbor.header.state == NeighbourState::Failed {
                self.known_neighbors.remove(&(index, ip));
            } else if ip.is_unicast_link_local() && self.links.contains_key(&index) && self.insert_neighbor(destination)
            {
                send_packet(&self.socket, message::encode_query(true), destination);
            }
        }
    }

    fn insert_neighbor(&mut self, neighbor: SocketAddrV6) -> bool {
        if self.known_neighbors.len() >= MAX_NEIGHBORS {
            self.known_neighbors.clear();
        }
        self.known_neighbors.insert((neighbor.scope_id(), *neighbor.ip()))
    }
}
