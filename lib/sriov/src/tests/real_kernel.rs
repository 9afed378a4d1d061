//! The netlink requests, against the running kernel.

use outboard_config::fabric::VfId;
use outboard_config::{Guid, Mac};
use outboard_test_support::run_in_namespaces;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::fixture::{GUID, MAC};
use crate::netlink::{self, VfSetting};
use crate::system::{Linux, System};

/// The kernel checks each attribute's size before it finds that loopback has no virtual functions.
#[test]
fn kernel_accepts_message_layouts() {
    run_in_namespaces(|| {
        let send =
            |message: &[u8]| Linux.send_netlink(NETLINK_ROUTE, message).map_err(|error| error.raw_os_error().unwrap());
        assert_eq!(send(&netlink::encode_link_up(1)), Ok(()));
        let ids =
            [VfId::Mac(Mac(MAC)), VfId::Guid(Guid(GUID.to_be_bytes()))].into_iter().flat_map(VfSetting::for_identity);
        for setting in
            ids.chain([VfSetting::Vlan(10), VfSetting::SpoofCheck, VfSetting::Untrusted, VfSetting::Link(true)])
        {
            let mut message = netlink::encode_set_vf(1, 0, setting);
            assert_eq!(send(&message), Err(nix::libc::EOPNOTSUPP), "{setting:?}");
            // The innermost attribute's length follows two headers and two nests.
            message[16 + 16 + 4 + 4] -= 4;
            assert_eq!(send(&message), Err(nix::libc::ERANGE), "{setting:?}");
        }
    });
}
