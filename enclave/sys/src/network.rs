//! Gives an interface its address, and the machine its default route.

use std::{
    ffi::CStr,
    io, mem,
    net::Ipv4Addr,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{self, AddressFamily, SocketType};

use crate::process::checked;

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}

/// Brings the interface up with this address.
pub fn configure_interface(name: &CStr, address: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
    let socket = control_socket()?;
    // SAFETY: the structure holds only numbers and a pointer, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.to_bytes()) {
        *place = *byte as libc::c_char;
    }
    let set = |call, request: &libc::ifreq| {
        // SAFETY: each of the three calls below only reads one `ifreq`, and follows no pointer in it.
        checked(unsafe { libc::ioctl(socket.as_raw_fd(), call, request) })
    };
    request.ifr_ifru.ifru_addr = socket_address(address);
    set(libc::SIOCSIFADDR, &request)?;
    request.ifr_ifru.ifru_netmask = socket_address(netmask);
    set(libc::SIOCSIFNETMASK, &request)?;
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    set(libc::SIOCSIFFLAGS, &request)
}

pub fn add_default_route(gateway: Ipv4Addr) -> io::Result<()> {
    add_route(|route| {
        route.rt_gateway = socket_address(gateway);
        route.rt_flags |= libc::RTF_GATEWAY;
    })
}

/// Says that this one address is on the interface's own link.
pub fn add_neighbour_route(interface: &'static CStr, address: Ipv4Addr) -> io::Result<()> {
    add_route(|route| {
        (route.rt_dst, route.rt_dev) = (socket_address(address), interface.as_ptr().cast_mut());
        route.rt_flags |= libc::RTF_HOST;
    })
}

fn add_route(fill: impl FnOnce(&mut libc::rtentry)) -> io::Result<()> {
    let socket = control_socket()?;
    // SAFETY: the structure holds only numbers and a pointer, for which zeros are valid.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    (route.rt_genmask, route.rt_flags) = (route.rt_dst, libc::RTF_UP);
    fill(&mut route);
    // SAFETY: the call only reads one `rtentry`, whose pointer is null or to a static string.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })
}

fn control_socket() -> io::Result<OwnedFd> {
    Ok(net::socket(AddressFamily::INET, SocketType::DGRAM, None)?)
}
