package pnet

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Read looks at the namespace. The PNET-IDs in extra, by interface name, go
// before those of the table.
func Read(extra map[string]string) (*Host, error) {
	t, err := readTable()
	if err != nil {
		return nil, err
	}
	addrs, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	return newHost(t.links, addrs, t.entries(), extra), nil
}

// stackedKinds are the links whose parent lies below them. That of a veth or a
// tunnel does not.
var stackedKinds = []string{"vlan", "macvlan", "macvtap", "ipvlan", "ipvtap", "macsec"}

func newHost(links []netlink.Link, addrs []netlink.Addr, entries []Entry, extra map[string]string) *Host {
	slices.SortFunc(links, func(a, b netlink.Link) int { return a.Attrs().Index - b.Attrs().Index })
	h := &Host{Entries: entries}
	for _, link := range links {
		const up = unix.IFF_UP | unix.IFF_LOWER_UP
		a := link.Attrs()
		in := &Interface{
			Index: a.Index, Name: a.Name, MAC: a.HardwareAddr, MTU: a.MTU, altNames: a.AltNames,
			Up: a.RawFlags&(up|unix.IFF_DORMANT) == up, Loopback: a.RawFlags&unix.IFF_LOOPBACK != 0,
		}
		if vlan, ok := link.(*netlink.Vlan); ok {
			in.tag = vlan.VlanId
		}
		h.Interfaces = append(h.Interfaces, in)
	}
	for i, link := range links {
		a, in := link.Attrs(), h.Interfaces[i]
		if a.NetNsID < 0 && slices.Contains(stackedKinds, link.Type()) {
			in.stack(h.Interface(a.ParentIndex))
		}
		h.Interface(a.MasterIndex).stack(in)
	}
	for _, a := range addrs {
		in := h.Interface(a.LinkIndex)
		if in == nil || a.IPNet == nil || a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != 0 {
			continue
		}
		if addr, ok := netip.AddrFromSlice(a.IP); ok {
			bits, _ := a.Mask.Size()
			in.Prefixes = append(in.Prefixes, netip.PrefixFrom(addr, bits))
		}
	}
	h.resolve(extra)
	return h
}

// FindRoute asks the kernel for its way to remote. The local address may be
// unspecified, or the zero Addr.
func FindRoute(local, remote netip.Addr) (Route, error) {
	local, remote = local.Unmap(), remote.Unmap()
	options := netlink.RouteGetOptions{Oif: remote.Zone()}
	if local.BitLen() == remote.BitLen() && !local.IsUnspecified() {
		options.SrcAddr = local.AsSlice()
	}
	routes, err := netlink.RouteGetWithOptions(remote.AsSlice(), &options)
	if err == nil && len(routes) == 0 {
		err = unix.ENETUNREACH
	}
	if err != nil {
		return Route{}, fmt.Errorf("no route to %v: %w", remote, err)
	}
	found := routes[0]
	source, gateway := found.Src, found.Gw
	if options.SrcAddr != nil {
		source = options.SrcAddr
	}
	if via, ok := found.Via.(*netlink.Via); ok {
		gateway = via.Addr
	}
	r := Route{Index: found.LinkIndex, Own: found.Type == unix.RTN_LOCAL}
	r.Source, _ = netip.AddrFromSlice(source)
	r.Gateway, _ = netip.AddrFromSlice(gateway)
	return r, nil
}
