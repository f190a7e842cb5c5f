package broker

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/smcnet/smcnet/internal/promote"
	"github.com/smcnet/smcnet/internal/promote/layout"
)

// A relay carries a connection for a program that has a Unix socket, the
// stand-in, in place of its TCP socket.
//
// If the broker dies, both sides must see a reset rather than an end of file. So
// the TCP socket lingers for no time, and one byte is always left unread in the
// Unix socket, until the stream has ended properly.
type relay struct {
	tcp    *net.TCPConn
	unix   *promote.Channel
	before int64  // bytes to take from TCP before unread
	unread []byte // what the ring held
}

const relayBuffer = 64 << 10

// newRelay takes ownership of socket, and answers the request.
func newRelay(socket int, ring promote.Ring, request layout.Message, lease *promote.Channel) (_ *relay, err error) {
	r := &relay{before: int64(request.Before), unread: make([]byte, len(ring.Pages))}
	if r.tcp, err = adoptTCP(socket); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.tcp.Close()
			lease.Close()
		}
	}()
	n, err := ring.CopyOut(r.unread, request.Taken, ring.Producer.Load())
	if err != nil {
		return nil, err
	}
	r.unread = r.unread[:n]

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	_, marked := unix.Write(pair[1], []byte{0})
	skipped := unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_PEEK_OFF, 1)
	if r.unix, err = promote.NewChannel(pair[0]); err != nil {
		return nil, err
	}
	if err = errors.Join(marked, skipped, r.tcp.SetLinger(0)); err == nil {
		err = promote.Send(lease, layout.Message{Kind: layout.KindStandIn}, pair[1])
	}
	if err != nil {
		r.unix.Close()
		return nil, err
	}
	return r, nil
}

// adoptTCP makes the socket non-blocking for all its holders. The shim has read
// the flag by then.
func adoptTCP(socket int) (*net.TCPConn, error) {
	f := os.NewFile(uintptr(socket), "tcp")
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		conn.Close()
		return nil, errors.New("not a TCP socket")
	}
	return tcp, nil
}

func (r *relay) run() {
	var inbound sync.WaitGroup
	inbound.Go(func() {
		if err := r.toProgram(); err == nil {
			_ = r.unix.CloseWrite() // fails only if the program has gone
		} else if failed := (*net.OpError)(nil); errors.As(err, &failed) && failed.Op == "read" {
			r.unix.Close()
		}
	})
	switch peerErr, programErr := r.toPeer(); {
	case peerErr != nil:
		// The program's writes fail from now on, but it gets what has arrived.
		_ = r.unix.CloseRead()
		inbound.Wait()
	case programErr == nil:
		_ = r.tcp.SetLinger(-1)
		r.awaitClose()
	}
	r.tcp.Close()
	r.unix.Close()
	inbound.Wait()
}

func (r *relay) toProgram() error {
	// The wrappers keep io from splicing, whose errors name no side.
	from, to := struct{ io.Reader }{r.tcp}, struct{ io.Writer }{r.unix.UnixConn}
	if _, err := io.CopyN(to, from, r.before); err != nil {
		return &net.OpError{Op: "read", Err: err}
	}
	if _, err := to.Write(r.unread); err != nil {
		return err
	}
	_, err := io.Copy(to, from)
	return err
}

// toPeer peeks past the unread byte, and then reads as many bytes as it saw.
func (r *relay) toPeer() (peerErr, programErr error) {
	raw, _ := r.unix.SyscallConn() // fails only for a nil connection
	buf := make([]byte, relayBuffer)
	for {
		var n int
		var err error
		closed := raw.Read(func(fd uintptr) bool {
			n, _, err = unix.Recvfrom(int(fd), buf, unix.MSG_PEEK)
			return !errors.Is(err, unix.EAGAIN)
		})
		if err = errors.Join(closed, err); err != nil || n == 0 {
			return nil, err
		}
		if _, err := r.tcp.Write(buf[:n]); err != nil {
			return err, nil
		}
		if _, err := io.ReadFull(r.unix.UnixConn, buf[:n]); err != nil {
			return nil, err
		}
	}
}

// awaitClose passes the program's end of file on, and returns when both
// directions have ended or the program has closed the stand-in.
func (r *relay) awaitClose() {
	_ = r.tcp.CloseWrite() // if the peer has reset it, toProgram finds out
	raw, _ := r.unix.SyscallConn()
	_ = raw.Read(func(fd uintptr) bool {
		p := []unix.PollFd{{Fd: int32(fd)}}
		if n, _ := unix.Poll(p, 0); n <= 0 {
			return false
		}
		_, _ = unix.Read(int(fd), make([]byte, 1))
		return true
	})
}
