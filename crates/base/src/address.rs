//! The IP address ranges that are not on the public internet.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::LazyLock,
};

use ipnet::IpNet;

/// IANA's special-purpose ranges, and Azure's host agent. For IPv6: all but global unicast, plus
/// Teredo and 6to4.
const RESERVED_NETWORKS: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 \
    169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 \
    ::/3 4000::/2 8000::/1 2001::/32 2002::/16";

/// An IPv4-mapped or NAT64 address is classified by the IPv4 address that it contains.
pub fn is_public_address(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
        let parse = |network: &str| network.parse().expect("the literal is in CIDR notation");
        RESERVED_NETWORKS.split(' ').map(parse).collect()
    });
    let address = match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    };
    !NETWORKS.iter().any(|network| network.contains(&address))
}

#[cfg(test)]
mod tests {
    #[test]
    fn private_addresses_are_not_public_in_any_notation() {
        let is_public = |address: &str| super::is_public_address(address.parse().unwrap());
        let private = "0.0.0.0 10.1.2.3 127.0.0.2 169.254.1.1 172.31.0.1 192.168.0.1 100.64.0.1 \
                       168.63.129.16 198.19.0.1 224.0.0.251 255.255.255.255 :: ::1 ::10.0.0.1 \
                       ::ffff:10.0.0.1 ::ffff:0.0.0.0 64:ff9b::a00:1 64:ff9b:1::cb00:7201 \
                       2002:a00:1:: 2001::1 fd00::1 fe80::1 ff02::1";
        assert_eq!(private.split(' ').find(|address| is_public(address)), None);
        let public = "172.32.0.1 203.0.114.1 2a00::1 ::ffff:203.0.114.1 64:ff9b::cb00:7201";
        assert_eq!(public.split(' ').find(|address| !is_public(address)), None);
    }
}
