//! Which ports to use, and which of two hosts' ports belong together.

use super::settings::{Choice, MAX_DEVICES};
use std::net::{IpAddr, Ipv6Addr};
use tensortier_platform::rdma::{Network, Port};
use tensortier_platform::topology::{Place, Topology};

/// Addresses that differ only in so many low bits are taken to reach each other.
const SUBNET_BITS: u32 = 16;

/// The user has named a port that this host lacks, or that is down.
#[derive(Debug, thiserror::Error)]
#[error("{device:?}{numbers} is no active RDMA port; these are: {}", active.join(", "))]
pub struct NoSuchPort {
    device: String,
    numbers: String,
    active: Vec<String>,
}

/// Chooses the named ports. If none is named, it chooses the port that has the address `control`,
/// which is that of the TCP streams. Failing that, it chooses all ports if `control` is a wildcard,
/// and otherwise the first.
pub fn choose(ports: &[Port], named: &[Choice], control: IpAddr) -> Result<Vec<Port>, NoSuchPort> {
    let is_control = |port: &Port| port.gid.to_canonical() == control.to_canonical();
    let best = |fits: &dyn Fn(&Port) -> bool| {
        let rank = |port: &&Port| {
            let link_local = port.gid.is_unicast_link_local();
            (!is_control(port), port.network, port.gid.to_ipv4_mapped().is_none(), link_local)
        };
        ports.iter().filter(|port| fits(port)).min_by_key(rank).cloned()
    };
    if !named.is_empty() {
        let missing = |Choice { device, numbers }: &Choice| {
            let active: Vec<_> = ports.iter().map(Port::to_string).collect();
            let numbers: String = numbers.iter().map(|number| format!(":{number}")).collect();
            NoSuchPort { device: device.clone(), numbers, active }
        };
        let find =
            |choice: &Choice| best(&|port| choice.covers(port)).ok_or_else(|| missing(choice));
        return named.iter().map(find).collect();
    }
    let same_port = |a: &Port, b: &Port| (&a.device, a.number) == (&b.device, b.number);
    let each = ports.chunk_by(same_port).filter_map(|gids| best(&|port| same_port(port, &gids[0])));
    Ok(match best(&is_control) {
        Some(port) => vec![port],
        None => each.take(if control.is_unspecified() { MAX_DEVICES } else { 1 }).collect(),
    })
}

/// Adds the ports that are nearest to each GPU, and on a host with several NUMA nodes to each of those.
pub fn add_near_ports(chosen: &mut Vec<Port>, ports: &[Port], host: &Topology) {
    let all = choose(ports, &[], Ipv6Addr::UNSPECIFIED.into()).expect("none is named");
    let cards: Vec<_> = all.iter().map(|port| host.rdma_device(&port.device)).collect();
    let nodes = host.numa_nodes.iter().filter(|_| host.numa_nodes.len() > 1);
    for place in host.gpus().into_iter().chain(nodes.map(|node| Place::on(Some(node.id)))) {
        let known = all.iter().zip(&cards).filter(|(_, card)| **card != Place::default());
        for port in place.nearest(known.filter(|(_, card)| !place.is_far_from(card))) {
            let is_new =
                chosen.iter().all(|it| (&it.device, it.number) != (&port.device, port.number));
            if is_new && chosen.len() < MAX_DEVICES {
                chosen.push(port.clone());
            }
        }
    }
}

/// For each of the peer's ports, the index of the local port of the same kind whose address is
/// nearest. A local port is used twice only if no other is left, and it seems to be in the same subnet.
pub fn pair(own: &[&Port], theirs: &[Option<(Network, Ipv6Addr)>]) -> Vec<Option<usize>> {
    let mut candidates = Vec::new();
    for (their_index, &(network, gid)) in
        theirs.iter().enumerate().filter_map(|(at, port)| Some((at, port.as_ref()?)))
    {
        for (own_index, port) in own.iter().enumerate() {
            if port.network == network
                && port.gid.to_ipv4_mapped().is_some() == gid.to_ipv4_mapped().is_some()
            {
                // All of an InfiniBand subnet's ports are equally near, so they pair up in order.
                let ignored = if network == Network::InfiniBand { 64 } else { 0 };
                let differing = (port.gid.to_bits() ^ gid.to_bits()) >> ignored;
                candidates.push((128 - differing.leading_zeros(), their_index, own_index));
            }
        }
    }
    candidates.sort_unstable();
    let mut pairs = vec![None; theirs.len()];
    for &(_, their_index, own_index) in &candidates {
        if pairs[their_index].is_none() && !pairs.contains(&Some(own_index)) {
            pairs[their_index] = Some(own_index);
        }
    }
    for (differing_bits, their_index, own_index) in candidates {
        if differing_bits <= SUBNET_BITS {
            pairs[their_index].get_or_insert(own_index);
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;
    use Network::*;

    fn host() -> Vec<Port> {
        let table = [
            ("eth0", 0, "fe80::1", RoceV1),
            ("eth0", 1, "fe80::1", RoceV2),
            ("eth0", 2, "::ffff:192.0.2.1", RoceV1),
            ("eth0", 3, "::ffff:192.0.2.1", RoceV2),
            ("eth1", 0, "2001:db8::1", RoceV2),
            ("eth1", 1, "::ffff:198.51.100.1", RoceV2),
            ("ib0", 0, "fe80::9", InfiniBand),
        ];
        let port = |(device, gid_index, gid, network): (&str, _, &str, _)| Port {
            device: device.into(),
            number: 1,
            gid_index,
            gid: gid.parse().unwrap(),
            network,
        };
        table.map(port).into()
    }

    fn chosen(named: &[&str], control: &str) -> Result<String, Box<dyn std::error::Error>> {
        let named: Vec<Choice> = named.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        let ports = choose(&host(), &named, control.parse().unwrap())?;
        let names: Vec<_> =
            ports.iter().map(|it| format!("{}/{}", it.device, it.gid_index)).collect();
        Ok(names.join(" "))
    }

    #[test]
    fn ports_are_chosen_by_address_then_by_type() {
        for (named, control, expected) in [
            (&[][..], "192.0.2.1", "eth0/3"),
            (&[], "::ffff:198.51.100.1", "eth1/1"),
            (&[], "2001:db8::1", "eth1/0"),
            (&[], "127.0.0.1", "eth0/3"),
            (&[], "0.0.0.0", "eth0/3 eth1/1 ib0/0"),
            (&["ib0", "eth1:1", " eth0:1:2 "], "192.0.2.1", "ib0/0 eth1/1 eth0/2"),
        ] {
            assert_eq!(chosen(named, control).unwrap(), expected);
        }
        for (name, cause) in
            [("eth0:2", "these are: eth0:1:0"), ("", "such as"), ("a:b", "such as")]
        {
            assert!(chosen(&[name], "::1").unwrap_err().to_string().contains(cause), "{name}");
        }
    }

    #[test]
    fn the_cards_next_to_each_gpu_and_numa_node_are_added() {
        let sysfs = tempfile::tempdir().unwrap();
        tensortier_platform::topology::describe_gpu_host(sysfs.path()).unwrap();
        let ports: Vec<_> =
            (0..6).map(|at| Port { device: format!("mlx5_{at}"), ..host().remove(3) }).collect();
        let added_to_last = |host: Topology| {
            let mut chosen = vec![ports[5].clone()];
            add_near_ports(&mut chosen, &ports, &host);
            let mut added: Vec<_> = chosen[1..].iter().map(|it| it.device.clone()).collect();
            added.sort();
            added.join(" ")
        };
        let all = added_to_last(Topology::read(sysfs.path(), |_| true));
        assert_eq!(all, "mlx5_0 mlx5_1 mlx5_2 mlx5_3 mlx5_4");
        let on_one_socket = added_to_last(Topology::read(sysfs.path(), |cpu| cpu < 4));
        assert_eq!(on_one_socket, "mlx5_0 mlx5_1 mlx5_2 mlx5_3");
        assert_eq!(added_to_last(Topology::read("/nowhere".as_ref(), |_| true)), "");
    }

    #[test]
    fn ports_pair_within_their_kind_and_subnet() {
        let host = host();
        let at = |network, gid: &str| Some((network, gid.parse().unwrap()));
        let theirs = [
            at(RoceV2, "::ffff:203.0.113.7"),
            at(RoceV2, "::ffff:198.51.100.7"),
            None,
            at(InfiniBand, "fe80::7"),
            at(RoceV2, "::ffff:192.0.2.7"),
            at(RoceV2, "2001:db8::7"),
        ];
        let pairs = pair(&[&host[3], &host[5], &host[6]], &theirs);
        assert_eq!(pairs, [None, Some(1), None, Some(2), Some(0), None]);
    }
}
