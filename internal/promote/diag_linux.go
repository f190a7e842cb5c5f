package promote

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/smcnet/smcnet/internal/promote/layout"
)

// AddrPort returns an address in Go's form.
func AddrPort(a layout.Address) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(a.IP).Unmap(), uint16(a.Port))
}

// Address is the reverse of AddrPort.
func Address(a net.Addr) layout.Address {
	tcp, _ := a.(*net.TCPAddr) // nil if the connection has been reset
	p := tcp.AddrPort()
	address := layout.Address{IP: p.Addr().As16(), Port: uint32(p.Port())}
	if zone := p.Addr().Zone(); zone != "" {
		if in, err := net.InterfaceByName(zone); err == nil {
			address.Scope = uint32(in.Index)
		}
	}
	return address
}

var errElsewhere = errors.New("the other end is not in this network namespace")

// A farEnd is the socket at the other end of a connection.
type farEnd struct {
	uid   uint32
	inode uint32 // 0 until it is accepted
}

// A diagRequest is a struct inet_diag_req_v2.
type diagRequest [56]byte

func (r *diagRequest) Len() int          { return len(r) }
func (r *diagRequest) Serialize() []byte { return r[:] }

// Offsets in struct inet_diag_msg.
const (
	replyState = 1
	replyUID   = 64
	replyInode = 68
	replyLen   = 72
)

func findFarEnd(o *layout.Offer) (farEnd, error) {
	local, remote := AddrPort(o.Local), AddrPort(o.Remote)
	body := diagRequest{unix.AF_INET6, unix.IPPROTO_TCP}
	if local.Addr().Is4() {
		body[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(body[8:], remote.Port())
	binary.BigEndian.PutUint16(body[10:], local.Port())
	copy(body[12:], remote.Addr().AsSlice())
	copy(body[28:], local.Addr().AsSlice())
	binary.NativeEndian.PutUint32(body[44:], o.Local.Scope)
	binary.NativeEndian.PutUint64(body[48:], 1<<64-1) // any cookie

	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, 0)
	request.AddData(&body)
	replies, err := request.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	switch {
	case errors.Is(err, unix.ENOENT):
		return farEnd{}, errElsewhere
	case err != nil:
		return farEnd{}, fmt.Errorf("sock_diag: %w", err)
	case len(replies) != 1 || len(replies[0]) < replyLen || replies[0][replyState] == unix.BPF_TCP_LISTEN:
		return farEnd{}, errElsewhere // an unknown pair finds the listener
	}
	return farEnd{binary.NativeEndian.Uint32(replies[0][replyUID:]), binary.NativeEndian.Uint32(replies[0][replyInode:])}, nil
}
