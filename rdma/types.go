package rdma

import (
	"net"
	"net/netip"
	"strconv"
)

// A Port describes the port that a Device stands for.
type Port struct {
	Device   string // the adapter, such as "mlx5_0" or "soft-eth0"
	Number   uint8  // on the adapter, from 1
	Ifindex  int    // of the network interface
	GID      GID
	MAC      MAC
	MTU      MTU // the largest path MTU that the interface carries
	Up       bool
	Software bool // this module's software device
}

// A GID is the address of a port. In RoCEv2 it is an IP address, with IPv4 in
// its IPv4-mapped form.
type GID [16]byte

// GIDFromAddr returns the RoCEv2 GID of an IP address.
func GIDFromAddr(a netip.Addr) GID { return a.As16() }

// Addr returns the IP address of a RoCEv2 GID.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// A MAC is an Ethernet address.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// A QPN is a 24-bit queue pair number.
type QPN uint32

// A PSN is a 24-bit packet sequence number, which wraps.
type PSN uint32

// The largest values of 24 bits.
const (
	MaxQPN QPN = 1<<24 - 1
	MaxPSN PSN = 1<<24 - 1
)

// Add returns the PSN n packets after p. The count may be negative.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & MaxPSN }

// Sub returns how far p is ahead of q, which is negative if it is behind.
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }

// An RKey lets a peer use a memory region.
type RKey uint32

// An LKey names a memory region in local work requests.
type LKey uint32

// An MTU is the code for the most payload in one packet, as CLC and LLC carry
// it. A larger code is a larger size.
type MTU uint8

// The path MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// MTUFor returns the largest path MTU that fits an interface's MTU, by the rule
// of Linux's rxe. The result is not valid if none fits.
func MTUFor(interfaceMTU int) MTU {
	const headers = 80
	m := MTU4096
	for m.Valid() && m.Bytes()+headers > interfaceMTU {
		m--
	}
	return m
}

// Valid reports whether m is one of the five codes.
func (m MTU) Valid() bool { return MTU256 <= m && m <= MTU4096 }

// Bytes returns the size that m stands for, or 0 if it is not valid.
func (m MTU) Bytes() int {
	if !m.Valid() {
		return 0
	}
	return 128 << m
}

func (m MTU) String() string {
	if !m.Valid() {
		return "MTU(" + strconv.Itoa(int(m)) + ")"
	}
	return strconv.Itoa(m.Bytes())
}
