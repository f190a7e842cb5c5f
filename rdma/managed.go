package rdma

import (
	"net/netip"
	"strconv"
)

// A ManagedDevice is a Device whose management traffic is the program's to
// handle, as packages mad and cm do. Software RoCE is one. A card is not, for
// the kernel owns its QP 1. Its reliable queue pairs implement [ManagedQP].
type ManagedDevice interface {
	Device

	// OpenUD makes an unreliable datagram queue pair.
	OpenUD(UDConfig) (UD, error)
}

// The queue pair that takes management datagrams, and its key.
const (
	ManagementQPN  QPN  = 1
	ManagementQKey QKey = 0x80010000
)

// A QKey admits datagrams to a queue pair.
type QKey uint32

// UDConfig describes an unreliable datagram queue pair to be made.
type UDConfig struct {
	Management bool // it is QP 1, of which a device has one, and QKey is implied
	QKey       QKey
	Depth      int // most datagrams that wait to be taken; more are dropped
}

// An Address names a datagram queue pair.
type Address struct {
	GID GID
	QPN QPN

	// UDPPort is 0 for the standard port, 4791. Anything else is a software
	// device of this module that found the standard port taken.
	UDPPort uint16
}

func (a Address) String() string {
	s := a.GID.Addr().String()
	if a.UDPPort != 0 {
		s = netip.AddrPortFrom(a.GID.Addr(), a.UDPPort).String()
	}
	if a.QPN != ManagementQPN {
		s += " QP " + strconv.Itoa(int(a.QPN))
	}
	return s
}

// A Datagram is one unreliable message, of at most the port's MTU.
type Datagram struct {
	Peer Address
	QKey QKey
	TOS  uint8 // the IP type of service or traffic class; only for sending
	Data []byte

	// Refused marks a datagram of ours that came back because the UDP port of
	// Peer is closed. Data may be cut short, or have bytes added.
	Refused bool
}

// A UD is an unreliable datagram queue pair. It serves control traffic, so it
// copies the data and needs no memory region.
type UD interface {
	// Address is what peers see as the source of its datagrams.
	Address() Address

	// Send does not block, and success does not mean that the datagram arrived.
	Send(Datagram) error

	// Incoming returns the receive queue, whose datagrams are the reader's to
	// keep. It is closed with the queue pair or the device.
	Incoming() <-chan Datagram

	Close() error
}

// A ManagedQP has what a connection manager and a test of the path need.
type ManagedQP interface {
	QP

	// ConnectFrom is Connect with the IP type of service, and with the PSN of
	// our first packet, which under a connection manager is the peer's choice.
	ConnectFrom(p Path, first PSN, tos uint8) error

	// Fail stops the queue pair as an error would, and flushes its requests.
	Fail(cause error)

	// Probe sends a packet with a payload of the given size, so far out of
	// sequence that any responder refuses it and says so. Follow it with an
	// empty WRITE, on a queue pair that is otherwise idle: by the time that
	// completes, Stats counts the answer, unless one of the two was lost.
	Probe(MTU) error

	Stats() QPStats
}

// QPStats are the totals of one queue pair.
type QPStats struct {
	Retransmissions uint64 // request packets that we sent again
	Duplicates      uint64 // request packets that came more than once
	ProbesAnswered  uint64
}
