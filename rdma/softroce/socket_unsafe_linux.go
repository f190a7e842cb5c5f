package softroce

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An mmsghdr is one datagram of sendmmsg or recvmmsg.
type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// mmsg calls sendmmsg or recvmmsg. Neither blocks on our socket, so the
// scheduler need not hear of it.
func mmsg(trap uintptr, fd int, msgs []mmsghdr, flags int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&msgs[0])), uintptr(len(msgs)), uintptr(flags), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// A sockaddr is a sockaddr_in or a sockaddr_in6. The scope of a link-local
// address is left out, since the socket is bound to its interface.
type sockaddr [unix.SizeofSockaddrInet6]byte

func (sa *sockaddr) set(ap netip.AddrPort) {
	*sa = sockaddr{}
	binary.BigEndian.PutUint16(sa[2:], ap.Port())
	if a := ap.Addr(); a.Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		*(*[4]byte)(sa[4:]) = a.As4()
	} else {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
		*(*[16]byte)(sa[8:]) = a.As16()
	}
}

func (sa *sockaddr) get() netip.AddrPort {
	port := binary.BigEndian.Uint16(sa[2:])
	if binary.NativeEndian.Uint16(sa[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(sa[8:])), port)
}

// A control is room for one control message, the only one that we ask for.
type control struct {
	unix.Cmsghdr
	data [48]byte // the longest is a sock_extended_err with a sockaddr_in6
}

const sizeofControl = int(unsafe.Sizeof(control{}))

func (c *control) pointer() *byte { return (*byte)(unsafe.Pointer(c)) }

// A sendControl is room for the segment size and the type of service.
type sendControl [2]struct {
	unix.Cmsghdr
	data [unix.SizeofPtr]byte // four bytes, and the padding that CmsgSpace adds
}

func (c *sendControl) pointer() *byte { return (*byte)(unsafe.Pointer(c)) }

// set fills in the header of message i and returns its data.
func (c *sendControl) set(i int, level, kind int32, size int) []byte {
	c[i].Level, c[i].Type = level, kind
	c[i].SetLen(unix.CmsgLen(size))
	return c[i].data[:size]
}

// socketDrops returns how many datagrams the kernel dropped at the socket.
func socketDrops(fd int) uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	// On failure the count stays 0.
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return uint64(info[unix.SK_MEMINFO_DROPS])
}
