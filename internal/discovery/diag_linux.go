package discovery

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A diag asks the kernel about TCP sockets in our network namespace. It keeps
// its netlink socket, because every connection costs a lookup.
type diag struct {
	mu sync.Mutex
	fd int // guarded by mu; -1 once closed
}

func openDiag() (*diag, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, fmt.Errorf("sock_diag: %w", err)
	}
	// A connected socket takes messages from the kernel only.
	if err := unix.Connect(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("sock_diag: %w", err)
	}
	return &diag{fd: fd}, nil
}

func (d *diag) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	unix.Close(d.fd)
	d.fd = -1
}

// A farEnd is the socket at the other end of a connection.
type farEnd struct {
	cookie uint64
	uid    uint32 // not to be trusted unless owned
	owned  bool   // a process has it: it is accepted, and not closed
	closed bool   // it has sent its FIN
}

var errElsewhere = errors.New("the other end is not in this network namespace")

// Offsets in struct inet_diag_req_v2 and inet_diag_msg, after the netlink header.
const (
	requestLen  = unix.NLMSG_HDRLEN + 56
	replyLen    = unix.NLMSG_HDRLEN + 72
	replyState  = 1
	replyCookie = 44
	replyUID    = 64
	replyInode  = 68
)

func (d *diag) farEnd(c *net.TCPConn) (farEnd, error) {
	local, remote := addresses(c)
	host := binary.NativeEndian
	var buf [512]byte
	host.PutUint32(buf[0:], requestLen)
	host.PutUint16(buf[4:], unix.SOCK_DIAG_BY_FAMILY)
	host.PutUint16(buf[6:], unix.NLM_F_REQUEST)
	body := buf[unix.NLMSG_HDRLEN:]
	body[0], body[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if local.Addr().Is4() {
		body[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(body[8:], remote.Port())
	binary.BigEndian.PutUint16(body[10:], local.Port())
	copy(body[12:], remote.Addr().AsSlice())
	copy(body[28:], local.Addr().AsSlice())
	if zone := c.LocalAddr().(*net.TCPAddr).Zone; zone != "" {
		if link, err := net.InterfaceByName(zone); err == nil {
			host.PutUint32(body[44:], uint32(link.Index))
		}
	}
	host.PutUint64(body[48:], 1<<64-1) // any cookie

	d.mu.Lock()
	n, err := unix.Write(d.fd, buf[:requestLen])
	if err == nil {
		n, err = unix.Read(d.fd, buf[:]) // the kernel answers within the write
	}
	d.mu.Unlock()
	switch {
	case err != nil:
		return farEnd{}, os.NewSyscallError("sock_diag", err)
	case host.Uint16(buf[4:]) == unix.NLMSG_ERROR:
		if errno := unix.Errno(-int32(host.Uint32(body))); errno != unix.ENOENT {
			return farEnd{}, os.NewSyscallError("sock_diag", errno)
		}
		return farEnd{}, errElsewhere
	case n < replyLen || body[replyState] == unix.BPF_TCP_LISTEN: // what an unknown pair finds
		return farEnd{}, errElsewhere
	}
	return farEnd{
		cookie: uint64(host.Uint32(body[replyCookie:])) | uint64(host.Uint32(body[replyCookie+4:]))<<32,
		uid:    host.Uint32(body[replyUID:]),
		owned:  host.Uint32(body[replyInode:]) != 0,
		closed: body[replyState] == unix.BPF_TCP_FIN_WAIT1 || body[replyState] == unix.BPF_TCP_FIN_WAIT2,
	}, nil
}

func addresses(c *net.TCPConn) (local, remote netip.AddrPort) {
	l, _ := c.LocalAddr().(*net.TCPAddr)
	r, _ := c.RemoteAddr().(*net.TCPAddr)
	return canonical(l.AddrPort()), canonical(r.AddrPort())
}
