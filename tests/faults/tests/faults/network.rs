//! A network that fails on request, inside the test's network namespace.
//!
//! The server listens on [`SERVER_ADDRESS`]. Each client connects to a different address, which is routed to a tun
//! device. A thread reads each packet from there, and either drops it or writes it back with its addresses swapped.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::libc;
use outboard_test_support::run_shell;
use parking_lot::{Mutex, MutexGuard};

pub const SERVER_ADDRESS: &str = "192.0.2.1";
pub const SERVER_PORT: u16 = 7470;
/// The last byte of the first client's address.
const FIRST_CLIENT_HOST: u8 = 10;
const TCP_FIN: u8 = 1;
const TCP_SYN: u8 = 2;
const TCP_RST: u8 = 4;
const TCP_ACK: u8 = 16;

/// The state of the network between one client and the server.
#[derive(Default)]
pub struct NetworkPath {
    pub loss_percent: u8,
    /// The client's ports of the open connections.
    pub open_ports: BTreeSet<u16>,
    /// Packets of these connections get a reset in response, as from a firewall that has lost its state.
    pub reset_ports: BTreeSet<u16>,
}

pub struct Network(Vec<Mutex<NetworkPath>>);

impl Network {
    pub fn start(client_count: u8, seed: u64) -> Arc<Self> {
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        let tun = tun.expect("cannot open /dev/net/tun; set its mode to 666, or run as root");
        let mut request = [0u8; size_of::<libc::ifreq>()];
        request[..4].copy_from_slice(b"tun0");
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&(libc::IFF_TUN | libc::IFF_NO_PI).to_le_bytes()[..2]);
        // SAFETY: `request` is an `ifreq` with a name and flags.
        assert_eq!(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
        run_shell(&format!(
            "ip link set lo up; ip link set tun0 mtu 32000 up; ip address add {SERVER_ADDRESS}/24 dev tun0"
        ));
        let network = Arc::new(Self((0..client_count).map(|_| Mutex::default()).collect()));
        let thread_network = network.clone();
        std::thread::spawn(move || thread_network.forward_packets(tun, fastrand::Rng::with_seed(seed)));
        network
    }

    /// The address that client `client_index` connects to, which is also its source address at the server.
    pub fn get_client_address(client_index: u8) -> String {
        format!("192.0.2.{}", FIRST_CLIENT_HOST + client_index)
    }

    pub fn lock_path(&self, client_index: u8) -> MutexGuard<'_, NetworkPath> {
        self.0[usize::from(client_index)].lock()
    }

    fn forward_packets(&self, mut tun: File, mut rng: fastrand::Rng) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let len = tun.read(&mut buffer).unwrap();
            let packet = &mut buffer[..len];
            // IPv4 without options, so the TCP header starts at byte 20.
            let is_tcp = len >= 40 && packet[0] == 0x45 && packet[9] == 6;
            let path = is_tcp.then(|| self.0.get(usize::from(packet[19].wrapping_sub(FIRST_CLIENT_HOST)))).flatten();
            let Some(mut path) = path.map(Mutex::lock) else { continue };
            let [source_port, destination_port] =
                [20, 22].map(|offset| u16::from_be_bytes([packet[offset], packet[offset + 1]]));
            let (client_port, flags) =
                (if source_port == SERVER_PORT { destination_port } else { source_port }, packet[33]);
            if flags == TCP_SYN {
                path.reset_ports.remove(&client_port);
                path.open_ports.insert(client_port);
            } else if flags & (TCP_FIN | TCP_RST) != 0 {
                path.open_ports.remove(&client_port);
            }
            let (is_dropped, is_reset) = (rng.u8(..100) < path.loss_percent, path.reset_ports.contains(&client_port));
            drop(path);
            // Neither checksum depends on the order of the addresses.
            packet[12..20].rotate_left(4);
            if !is_dropped && !is_reset {
                tun.write_all(packet).unwrap();
            } else if !is_dropped && flags & (TCP_ACK | TCP_RST) == TCP_ACK {
                tun.write_all(&build_reset(packet)).unwrap();
            }
        }
    }
}

/// Builds the TCP reset that responds to `packet`, whose addresses have already been swapped.
fn build_reset(packet: &[u8]) -> [u8; 40] {
    let mut reset = [0; 40];
    reset[..24].copy_from_slice(&packet[..24]);
    // Swap the ports, and use the acknowledgement number as the sequence number.
    reset[20..24].rotate_left(2);
    reset[24..28].copy_from_slice(&packet[28..32]);
    // The total length, a zeroed IP checksum, the TCP header length and the flags.
    (reset[2], reset[3], reset[10], reset[11], reset[32], reset[33]) = (0, 40, 0, 0, 5 << 4, TCP_RST);
    // The TCP checksum also covers the addresses, the protocol number and the segment length.
    let (ip_checksum, tcp_checksum) = (compute_checksum(&reset[..20], 0), compute_checksum(&reset[12..], 6 + 20));
    reset[10..12].copy_from_slice(&ip_checksum);
    reset[36..38].copy_from_slice(&tcp_checksum);
    reset
}

/// The Internet checksum of `bytes`, with `initial_sum` added.
fn compute_checksum(bytes: &[u8], initial_sum: u32) -> [u8; 2] {
    let sum = bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum::<u32>() + initial_sum;
    (!u16::try_from((sum - 1) % 0xffff + 1).unwrap()).to_be_bytes()
}
