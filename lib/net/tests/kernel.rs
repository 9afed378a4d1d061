//! Reconciliation against the real kernel and a real DHCP server, in a private network namespace.

use std::time::Duration;

use outboard_config::Config;
use outboard_net::dhcp::Leases;
use outboard_net::{NetworkConfig, NetworkManager};
use outboard_test_support::{run_in_namespaces, run_shell};

/// Creates two ports whose peers are in the namespace `switch`.
const CREATE_PORTS: &str = "mount -t tmpfs none /run; ip netns add switch
    for n in 0 1; do
        ip link add name eth$n address 02:00:00:00:00:0$n type veth peer name p$n netns switch
        ip -n switch link set p$n up
    done";

/// Runs `test_body` in new namespaces that have the ports of [`CREATE_PORTS`].
fn run_with_ports(test_body: impl Future<Output = ()>) {
    run_in_namespaces(|| {
        run_shell(CREATE_PORTS);
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test_body);
    });
}

fn parse_config(links: &str) -> NetworkConfig {
    let text = format!("cluster.name = 'lab'\n[[node]]\nname = 'n1'\nrole = 'both'\nlink = [{links}]");
    let node = Config::parse(&text).unwrap().nodes.remove(0);
    NetworkConfig { hostname: Some(node.name), links: node.links, ..NetworkConfig::default() }
}

/// Returns the output of `ip` without link-local addresses and carrier states, which the kernel changes asynchronously.
fn dump_network() -> String {
    run_shell(
        "ip -o link | sed -E 's/^[0-9]+: ([^@:]+).*(mtu [0-9]+).*/\\1 \\2/'
        ip -o address show scope global | awk '{ print $2, $4 }'
        { ip route show proto static; ip -6 route show proto static; } | sed 's/ linkdown//'",
    )
}

#[test]
fn reconciliation_converges_from_any_config() {
    run_with_ports(async {
        let cases = [
            ("{ name = 'eth0', addresses = ['10.0.0.2/24'] }", vec!["eth0 mtu 1500", "eth1 mtu 1500", "eth0 10.0.0.2/24"]),
            (
                "{ name = 'lan', mac = '02:00:00:00:00:00', mtu = 9000, gateway = '10.0.0.1',
                   addresses = ['10.0.0.3/24', '10.0.0.2/24', 'fd00::2/64'],
                   routes = [{ to = '::/0', via = 'fd00::1', metric = 0 }, { to = '10.5.0.0/16' }, { to = 'fd05::/64' }] }",
                vec![
                    "lan mtu 9000",
                    "lan fd00::2/64",
                    "default via 10.0.0.1 dev lan",
                    "default via fd00::1",
                    "10.5.0.0/16",
                ],
            ),
            (
                "{ name = 'eth1', mac = '02:00:00:00:00:00', dhcp = false },
                 { name = 'eth0', mac = '02:00:00:00:00:01', addresses = ['10.0.0.2/16'], gateway = '10.0.7.1' }",
                vec!["eth1 mtu 1500\neth0 mtu 1500", "eth0 10.0.0.2/16", "default via 10.0.7.1 dev eth0"],
            ),
            ("{ name = 'eth0', mac = '02:00:00:00:00:01', dhcp = false }", vec!["_port"]),
        ];
        let mut network = NetworkManager::new(Leases::new()).unwrap();
        let mut first_dumps = vec![None; cases.len()];
        let mut rng = fastrand::Rng::with_seed(1);
        for case in (0..cases.len()).chain((0..30).map(|_| rng.usize(..cases.len()))) {
            let config = parse_config(cases[case].0);
            assert_eq!(network.reconcile(&config).await.unwrap().problems, [""; 0]);
            assert_eq!(network.reconcile(&config).await.unwrap().change_count, 0);
            let dump = dump_network();
            assert!(cases[case].1.iter().all(|part| dump.contains(part)), "{dump}");
            let mut lines: Vec<String> = dump.lines().map(str::to_owned).collect();
            lines.sort();
            assert_eq!(first_dumps[case].get_or_insert(lines.clone()), &lines);
        }
    });
}

#[test]
fn failed_steps_do_not_block_others() {
    run_with_ports(async {
        run_shell("ip link add name br0 type bridge; ip address add 10.7.0.1/24 dev br0");
        let links = "{ name = 'br0', mac = '02:00:00:00:00:00', addresses = ['10.0.0.2/24'] },
                     { name = 'gone', mac = '02:00:00:00:00:09' },
                     { name = 'eth1', dhcp = true, addresses = ['10.1.0.2/24'], gateway = '10.2.0.1' }";
        let problems =
            NetworkManager::new(Leases::new()).unwrap().reconcile(&parse_config(links)).await.unwrap().problems;
        assert!(problems[0].starts_with("link eth1: cannot add the route to 0.0.0.0/0 via 10.2.0.1: "), "{problems:?}");
        assert!(problems[1].starts_with("link gone: no port has the MAC 02:00:00:00:00:09"), "{problems:?}");
        assert!(
            dump_network().contains("10.0.0.2/24") && dump_network().contains("br0 10.7.0.1/24"),
            "{}",
            dump_network()
        );
    });
}

#[test]
fn renewed_dhcp_lease_survives_restart() {
    run_with_ports(async {
        run_shell("ip -n switch address add 10.0.0.1/24 dev p0");
        let dnsmasq = "netns exec switch dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping \
            --dhcp-leasefile=/run/leases --dhcp-range=10.0.0.50,10.0.0.50,1h --dhcp-option=option:T1,3 \
            --dhcp-option=option:mtu,1400 --dhcp-option=option:dns-server,10.0.0.53 \
            --dhcp-option=option:classless-static-route,10.8.0.0/16,10.0.0.8,0.0.0.0/0,10.0.0.9";
        let mut server = tokio::process::Command::new("ip");
        let _server = server.args(dnsmasq.split_whitespace()).kill_on_drop(true).spawn().unwrap();

        let (mut network, config) = (NetworkManager::new(Leases::new()).unwrap(), parse_config(""));
        let mut expiries = Vec::new();
        while expiries.len() < 2 {
            network.reconcile(&config).await.unwrap();
            let timeout = Duration::from_secs(120);
            tokio::time::timeout(timeout, network.changed()).await.expect("no lease; this test needs dnsmasq");
            expiries.extend(network.leases().values().map(|lease| lease.expires));
            expiries.dedup();
        }
        let leased = dump_network();
        for part in ["eth0 mtu 1400", "eth0 10.0.0.50/24", "10.8.0.0/16 via 10.0.0.8", "default via 10.0.0.9"] {
            assert!(leased.contains(part), "{leased}");
        }
        assert!(run_shell("cat /run/leases").contains(" n1 "));
        let mut leases = network.leases().clone();
        assert_eq!(leases.values().next().unwrap().dns, [std::net::Ipv4Addr::new(10, 0, 0, 53)]);
        drop(network);

        assert_eq!(NetworkManager::new(leases.clone()).unwrap().reconcile(&config).await.unwrap().change_count, 0);
        leases.values_mut().for_each(|lease| lease.expires = Duration::ZERO);
        NetworkManager::new(leases).unwrap().reconcile(&config).await.unwrap();
        assert!(!dump_network().contains("10.0.0."), "{}", dump_network());
    });
}
