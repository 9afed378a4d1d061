//! Acquires and renews a DHCP lease.
//!
//! The client requests broadcast replies, which IPoIB requires anyway. A UDP socket bound to the interface then
//! receives them before the interface has an address, so no raw socket is needed.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU32;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use dhcproto::v4::{CLIENT_PORT, DhcpOption, Flags, HType, Message, MessageType, Opcode, OptionCode, SERVER_PORT};
use dhcproto::{Decodable, Encodable};
use outboard_config::Name;
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::{sleep, timeout};

use super::lease::{Lease, uptime};

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Low, because a switch port can take half a minute to start forwarding, and the node is unreachable until then.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(16);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Some relays drop anything shorter than a BOOTP message.
const MIN_MESSAGE_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Client {
    pub index: u32,
    pub name: String,
    pub address: Vec<u8>,
    pub infiniband: bool,
    pub hostname: Option<Name>,
}

enum Reply {
    Granted(Lease),
    Refused,
    TimedOut,
}

impl Client {
    /// Calls `report` with each new lease, and with `None` when a lease is lost. Requests `preferred` first. Never
    /// returns.
    pub async fn run(self, mut preferred: Option<Ipv4Addr>, report: impl Fn(Option<Lease>)) {
        loop {
            match self.open_socket() {
                Ok(socket) => {
                    if let Reply::Granted(lease) = self.acquire(&socket, preferred.take()).await {
                        log::info!("link {}: leased {} from {}", self.name, lease.address, lease.server);
                        preferred = Some(lease.address.addr());
                        self.renew_until_lost(&socket, lease, &report).await;
                        log::warn!("link {}: lost the DHCP lease", self.name);
                        report(None);
                    }
                    sleep(MIN_RETRY_DELAY).await;
                }
                Err(error) => {
                    log::error!("link {}: cannot open a DHCP socket: {error}", self.name);
                    sleep(MAX_RETRY_DELAY).await;
                }
            }
        }
    }

    fn open_socket(&self) -> io::Result<UdpSocket> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.set_broadcast(true)?;
        socket.bind_device_by_index_v4(NonZeroU32::new(self.index))?;
        socket.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, CLIENT_PORT).into())?;
        UdpSocket::from_std(socket.into())
    }

    async fn acquire(&self, socket: &UdpSocket, preferred: Option<Ipv4Addr>) -> Reply {
        let mut discover = self.build_message(MessageType::Discover, None);
        if let Some(address) = preferred {
            discover.opts_mut().insert(DhcpOption::RequestedIpAddress(address));
        }
        let Reply::Granted(offer) = send_with_retries(socket, &discover, Ipv4Addr::BROADCAST, Duration::MAX).await
        else {
            return Reply::TimedOut;
        };
        let mut request = self.build_message(MessageType::Request, None);
        request.set_xid(discover.xid());
        request.opts_mut().insert(DhcpOption::RequestedIpAddress(offer.address.addr()));
        request.opts_mut().insert(DhcpOption::ServerIdentifier(offer.server));
        send_with_retries(socket, &request, Ipv4Addr::BROADCAST, uptime() + REQUEST_TIMEOUT).await
    }

    /// Renews `lease` until the server refuses or the lease expires.
    async fn renew_until_lost(&self, socket: &UdpSocket, mut lease: Lease, report: &impl Fn(Option<Lease>)) {
        loop {
            report(Some(lease.clone()));
            sleep(lease.renew.saturating_sub(uptime())).await;
            let request = self.build_message(MessageType::Request, Some(lease.address.addr()));
            let mut reply = send_with_retries(socket, &request, lease.server, lease.rebind).await;
            if matches!(reply, Reply::TimedOut) {
                reply = send_with_retries(socket, &request, Ipv4Addr::BROADCAST, lease.expires).await;
            }
            let Reply::Granted(renewed) = reply else { return };
            lease = renewed;
        }
    }

    fn build_message(&self, kind: MessageType, client_address: Option<Ipv4Addr>) -> Message {
        let mut message = Message::default();
        let client_id = if self.infiniband {
            // RFC 4390: the hardware address does not fit, so it is omitted and an RFC 4361 client identifier is
            // required. This identifier matches that of ConnectX boot firmware: enterprise number 713, then the port
            // GUID.
            message.set_htype(HType::from(32)).set_chaddr(&[]);
            [&[0xff, 0, 0, 0, 0, 0, 2, 0, 0, 2, 0xc9, 0], &self.address[self.address.len().saturating_sub(8)..]]
                .concat()
        } else {
            message.set_chaddr(&self.address);
            [&[1], &self.address[..]].concat()
        };
        match client_address {
            Some(address) => message.set_ciaddr(address),
            None => message.set_flags(Flags::default().set_broadcast()),
        };
        let options = message.opts_mut();
        options.insert(DhcpOption::MessageType(kind));
        options.insert(DhcpOption::ClientIdentifier(client_id));
        options.insert(DhcpOption::ParameterRequestList(vec![
            OptionCode::SubnetMask,
            OptionCode::ClasslessStaticRoute,
            OptionCode::Router,
            OptionCode::DomainNameServer,
            OptionCode::InterfaceMtu,
            OptionCode::NtpServers,
        ]));
        if let Some(hostname) = &self.hostname {
            options.insert(DhcpOption::Hostname(hostname.to_string()));
        }
        message
    }
}

/// Sends `message` with exponential backoff until a reply arrives or [`uptime`] reaches `deadline`.
async fn send_with_retries(socket: &UdpSocket, message: &Message, destination: Ipv4Addr, deadline: Duration) -> Reply {
    let mut bytes = message.to_vec().expect("the options are short and fixed");
    bytes.resize(bytes.len().max(MIN_MESSAGE_BYTES), 0);
    let backoff =
        ExponentialBuilder::new().with_min_delay(MIN_RETRY_DELAY).with_max_delay(MAX_RETRY_DELAY).without_max_times();
    for delay in backoff.build().take_while(|_| uptime() < deadline) {
        let sent_at = uptime();
        if let Err(error) = socket.send_to(&bytes, (destination, SERVER_PORT)).await {
            log::debug!("cannot send to the DHCP server {destination}: {error}");
        }
        // Jitter desynchronizes machines that were powered on together.
        let reply_timeout = delay.mul_f32(1.0 + fastrand::f32() / 4.0).min(deadline.saturating_sub(sent_at));
        if let Ok(reply) = timeout(reply_timeout, receive_reply(socket, message, sent_at)).await {
            return reply;
        }
    }
    Reply::TimedOut
}

async fn receive_reply(socket: &UdpSocket, request: &Message, sent_at: Duration) -> Reply {
    let is_discover = request.opts().has_msg_type(MessageType::Discover);
    let expected_type = if is_discover { MessageType::Offer } else { MessageType::Ack };
    let mut buffer = [0; 2048];
    loop {
        let Ok(length) = socket.recv(&mut buffer).await else { continue };
        let Ok(reply) = Message::from_bytes(&buffer[..length]) else { continue };
        // `chaddr` panics on a length above 16, so the lengths are compared first.
        let is_matching =
            reply.xid() == request.xid() && reply.hlen() == request.hlen() && reply.chaddr() == request.chaddr();
        if !is_matching || reply.opcode() != Opcode::BootReply {
            continue;
        }
        if reply.opts().has_msg_type(MessageType::Nak) && !is_discover {
            return Reply::Refused;
        }
        // A proxy DHCP offer has no address, so it is ignored here.
        if let Some(lease) = Lease::from_reply(&reply, sent_at).filter(|_| reply.opts().has_msg_type(expected_type)) {
            return Reply::Granted(lease);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipoib_request_follows_rfc_4390() {
        let client =
            Client { index: 1, name: "ib0".into(), address: (1..=20).collect(), infiniband: true, hostname: None };
        let bytes = client.build_message(MessageType::Discover, None).to_vec().unwrap();
        assert_eq!(bytes[1..3], [32, 0], "htype and hlen");
        assert_eq!(bytes[10..12], [0x80, 0], "the broadcast flag");
        assert_eq!(bytes[28..44], [0; 16], "chaddr");
        let identifier = bytes.windows(22).find(|option| option[..3] == [61, 20, 0xff]).unwrap();
        assert_eq!(identifier[14..], [13, 14, 15, 16, 17, 18, 19, 20]);
    }
}
