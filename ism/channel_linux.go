package ism

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

type kind uint8

const (
	kindHello      kind = iota + 1 // GID and VLAN, with the signals memfd and perhaps an eventfd
	kindRefuse                     // answers a hello whose VLAN does not fit
	kindRegister                   // Token, Size, Count and Index, with the memfd
	kindRegistered                 // Token, and in Code an errno or zero
	kindUnregister                 // Token
	kindEvent                      // Code and Info
	kindRing                       // the doorbell between different users
)

// A message is one packet of the side channel, big-endian. Unused fields are zero.
type message struct {
	Version uint8
	Kind    kind
	VLAN    VLAN
	Code    uint32
	GID     GID
	Token   Token
	Info    uint64
	Size    uint32
	Count   uint16
	Index   SignalIndex // of element 0
}

const messageLen = 48

var errProtocol = errors.New("the remote ISM device broke the protocol")

func (m message) encode() []byte {
	m.Version = formatVersion
	b, _ := binary.Append(nil, binary.BigEndian, m) // a fixed-size struct cannot fail
	return b
}

func parseMessage(b []byte) (m message, err error) {
	if _, err := binary.Decode(b, binary.BigEndian, &m); err != nil || len(b) != messageLen || m.Version != formatVersion {
		return message{}, errProtocol
	}
	return m, nil
}

// A channel is the Unix socket between two devices. Its end is how each learns
// that the other's process has gone.
type channel struct {
	*os.File
	raw syscall.RawConn
}

func newChannel(fd int) channel {
	f := os.NewFile(uintptr(fd), "ism")
	raw, _ := f.SyscallConn() // fails only for a nil file
	return channel{f, raw}
}

// send never waits: a peer that has stopped reading must not hold us up.
func (c channel) send(packet []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	var sendErr error
	err := c.raw.Control(func(fd uintptr) {
		sendErr = unix.Sendmsg(int(fd), packet, rights, nil, unix.MSG_NOSIGNAL)
	})
	return errors.Join(err, os.NewSyscallError("sendmsg", sendErr))
}

// receive returns the next message and its descriptors, which the caller closes.
// The kernel leaves out those that do not fit the descriptor limit.
func (c channel) receive() (message, []int, error) {
	var packet [messageLen + 1]byte
	control := make([]byte, unix.CmsgSpace(2*4))
	var n, controlLen int
	var recvErr error
	err := c.raw.Read(func(fd uintptr) bool {
		// A peer that closes with messages unread causes one ECONNRESET, ahead
		// of what it had sent.
		for recvErr = unix.ECONNRESET; errors.Is(recvErr, unix.ECONNRESET); {
			n, controlLen, _, _, recvErr = unix.Recvmsg(int(fd), packet[:], control, unix.MSG_CMSG_CLOEXEC)
		}
		return !errors.Is(recvErr, unix.EAGAIN)
	})
	if err = errors.Join(err, recvErr); err != nil {
		return message{}, nil, err
	}
	var fds []int
	if controls, _ := unix.ParseSocketControlMessage(control[:controlLen]); len(controls) > 0 {
		fds, _ = unix.ParseUnixRights(&controls[0])
	}
	m, err := parseMessage(packet[:n])
	if err != nil {
		closeAll(fds)
		if n == 0 {
			err = io.EOF
		}
		return message{}, nil, err
	}
	return m, fds, nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}
