//! Where a queue pair can be reached.

use std::io;
use std::net::Ipv6Addr;

use pinhold::registrar::Verbs;

use super::abi::{IBV_LINK_LAYER_ETHERNET, IBV_PORT_ACTIVE, PortAttr};
use super::library::Library;

/// What a peer needs in order to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) gid: [u8; 16],
    pub(super) queue_pair: u32,
    pub(super) lid: u16,
    pub(super) mtu: u16,
}

impl Address {
    /// The address as bytes, to send to another process.
    pub fn to_bytes(self) -> [u8; 24] {
        let numbers =
            u64::from(self.queue_pair) << 32 | u64::from(self.lid) << 16 | u64::from(self.mtu);
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(&self.gid);
        bytes[16..].copy_from_slice(&numbers.to_be_bytes());
        bytes
    }

    /// The reverse of [`Address::to_bytes`].
    pub fn from_bytes(bytes: [u8; 24]) -> Self {
        let [gid @ .., a, b, c, d, e, f, g, h] = bytes;
        Self {
            gid,
            queue_pair: u32::from_be_bytes([a, b, c, d]),
            lid: u16::from_be_bytes([e, f]),
            mtu: u16::from_be_bytes([g, h]),
        }
    }
}

/// An active port of a device.
pub(super) struct Port {
    pub(super) number: u8,
    /// The entry of the port's table that Ethernet routes by. InfiniBand routes by LID.
    pub(super) gid_index: Option<u8>,
    /// The port's address, with no queue pair yet.
    pub(super) address: Address,
}

impl Port {
    pub(super) fn first_active(library: &Library, verbs: &Verbs) -> io::Result<Self> {
        let query = |number| {
            let mut port = PortAttr::default();
            // SAFETY: `verbs` keeps the context open, and `port` is valid for writing.
            let status = unsafe { (library.query_port)(verbs.context(), number, &mut port) };
            (status == 0).then_some((number, port))
        };
        let active = (1..=u8::MAX).map_while(query).find(|(_, port)| port.state == IBV_PORT_ACTIVE);
        let (number, port) = active.ok_or_else(|| {
            let name = verbs.device().name();
            let message =
                format!("no port of the RDMA device {name:?} is active. Check `rdma link`.");
            io::Error::new(io::ErrorKind::NetworkDown, message)
        })?;
        let route = (port.link_layer == IBV_LINK_LAYER_ETHERNET)
            .then(|| best_gid(library, verbs, number, port.gid_tbl_len))
            .flatten();
        let gid = route.map_or([0; 16], |(_, gid)| gid.octets());
        let address = Address { gid, queue_pair: 0, lid: port.lid, mtu: port.active_mtu as u16 };
        Ok(Self { number, gid_index: route.map(|(index, _)| index), address })
    }
}

/// Picks an IPv4 address if the port has one, since a link-local address often has no route. Of
/// equal entries the last wins, because RoCE v2 follows v1 in the table.
fn best_gid(library: &Library, verbs: &Verbs, port: u8, entries: i32) -> Option<(u8, Ipv6Addr)> {
    let query = |index: u8| {
        let mut gid = 0u128;
        // SAFETY: `verbs` keeps the context open, and `gid` has the size of an `ibv_gid`.
        let status = unsafe { (library.query_gid)(verbs.context(), port, index.into(), &mut gid) };
        (status == 0 && gid != 0).then(|| (index, Ipv6Addr::from(gid.to_ne_bytes())))
    };
    let gids = (0..=u8::MAX).take(entries as usize).filter_map(query);
    gids.max_by_key(|(_, gid)| gid.to_ipv4_mapped().is_some())
}
