package smc

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/smcnet/smcnet/linkgroup"
)

// A Conn is a connection in any mode. It has the methods and the errors of a
// [net.TCPConn], except for SyscallConn and File: the data bypasses the socket,
// so code that used the descriptor would lose it. Set socket options through
// [Dialer.Control] or [ListenConfig.Control].
type Conn struct {
	*endpoint
	cleanup runtime.Cleanup
}

// An endpoint is the part of a Conn that its stack refers to, so that a Conn
// which the program has dropped can be collected and closed.
type endpoint struct {
	stack   *Stack
	network string
	tcp     *net.TCPConn        // never embedded: its ReadFrom and writev would bypass the stream
	stream  *linkgroup.Stream   // nil for a fallback
	roce    *linkgroup.RoCEConn // nil unless the mode is SMC-R
	info    Info

	promotion promotion // nil unless it is a fallback that may be promoted

	role   linkgroup.Role
	serial uint64 // orders listings
	plain  plainMeter

	linkTimedOut bool // during this very handshake
}

func newConn(e *endpoint) *Conn {
	c := &Conn{endpoint: e}
	c.cleanup = runtime.AddCleanup(c, func(e *endpoint) { go e.close() }, e) // nobody is left to tell of an error
	return c
}

// Info returns the connection's mode, and the reason if that is TCP. The mode
// changes only if the other end runs under smcrun: such a connection starts as
// TCP, and becomes SMC-D once it is busy.
func (c *Conn) Info() Info { return c.currentInfo() }

// opError shapes a stream's error as package net does.
func (e *endpoint) opError(op, call string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // a wrapped one is a failure, and needs its operation
		return err
	}
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // only a bare errno lacks its call
		err = os.NewSyscallError(call, errno)
	}
	if op == "set" {
		return &net.OpError{Op: op, Net: e.network, Addr: e.tcp.LocalAddr(), Err: err}
	}
	return &net.OpError{Op: op, Net: e.network, Source: e.tcp.LocalAddr(), Addr: e.tcp.RemoteAddr(), Err: err}
}

// Read implements [net.Conn].
func (c *Conn) Read(p []byte) (n int, err error) {
	if c.stream == nil {
		n, err = c.readFallback(p)
		c.count(&c.plain.received, int64(n))
	} else if n, err = c.stream.Read(p); err != nil {
		err = c.opError("read", "read", err)
	}
	runtime.KeepAlive(c)
	return n, err
}

// Write implements [net.Conn]. Unlike TCP's, an SMC connection's first Write to
// a peer that has closed already fails, with EPIPE.
func (c *Conn) Write(p []byte) (n int, err error) {
	if c.stream == nil {
		n, err = c.writeFallback(p)
		c.count(&c.plain.sent, int64(n))
	} else if n, err = c.stream.Write(p); err != nil {
		err = c.opError("write", "write", err)
	}
	runtime.KeepAlive(c)
	return n, err
}

// Close implements [net.Conn]. Once it has returned nil, the peer gets all that
// was written even if the process exits. For SMC-R that means waiting for the
// peer's acknowledgement.
func (c *Conn) Close() error {
	c.cleanup.Stop()
	return c.close()
}

func (e *endpoint) close() error {
	if e.stream == nil {
		e.stack.forget(e)
		return e.closeFallback()
	}
	err := e.stream.Close()
	if err != net.ErrClosed { //nolint:errorlint // the bare error means that another call is closing it
		e.tcp.Close() // last, because a peer takes an early FIN for our death
		e.stack.forget(e)
	}
	return e.opError("close", "close", err)
}

// reset closes a connection that the program never got.
func (e *endpoint) reset() {
	_ = e.setLinger(0) // if it is closed already, so be it
	_ = e.close()
}

// CloseRead is that of [net.TCPConn].
func (c *Conn) CloseRead() error {
	if c.stream == nil {
		return c.tcp.CloseRead()
	}
	return c.opError("close", "shutdown", c.stream.CloseRead())
}

// CloseWrite is that of [net.TCPConn].
func (c *Conn) CloseWrite() error {
	if c.promotion != nil {
		c.promotion.StopWriting()
	}
	if c.stream == nil {
		return c.tcp.CloseWrite()
	}
	return c.opError("close", "shutdown", c.stream.CloseWrite())
}

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error {
	if c.promotion != nil {
		c.promotion.SetReadDeadline(t)
	}
	if c.stream == nil {
		return c.tcp.SetReadDeadline(t)
	}
	return c.opError("set", "", c.stream.SetReadDeadline(t))
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error {
	if c.promotion != nil {
		c.promotion.SetWriteDeadline(t)
	}
	if c.stream == nil {
		return c.tcp.SetWriteDeadline(t)
	}
	return c.opError("set", "", c.stream.SetWriteDeadline(t))
}

// SetLinger is that of [net.TCPConn]: after SetLinger(0), Close resets the connection.
func (c *Conn) SetLinger(sec int) error { return c.setLinger(sec) }

func (e *endpoint) setLinger(sec int) error {
	if e.stream != nil {
		e.stream.SetAbortOnClose(sec == 0)
	}
	return e.tcp.SetLinger(sec)
}

// LocalAddr returns the TCP connection's [*net.TCPAddr].
func (c *Conn) LocalAddr() net.Addr { return c.tcp.LocalAddr() }

// RemoteAddr returns the TCP connection's [*net.TCPAddr].
func (c *Conn) RemoteAddr() net.Addr { return c.tcp.RemoteAddr() }

// SetNoDelay applies to the TCP socket. SMC never waits for more data.
func (c *Conn) SetNoDelay(noDelay bool) error { return c.tcp.SetNoDelay(noDelay) }

// SetKeepAlive applies to the TCP socket, whose failure ends an SMC-R connection too.
func (c *Conn) SetKeepAlive(keepAlive bool) error { return c.tcp.SetKeepAlive(keepAlive) }

// SetKeepAlivePeriod applies to the TCP socket.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error { return c.tcp.SetKeepAlivePeriod(d) }

// SetKeepAliveConfig applies to the TCP socket.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.tcp.SetKeepAliveConfig(config)
}

// SetReadBuffer applies to the TCP socket. The handshake has fixed the size of
// an SMC ring: see [Config.ReadBuffer].
func (c *Conn) SetReadBuffer(bytes int) error { return c.tcp.SetReadBuffer(bytes) }

// SetWriteBuffer applies to the TCP socket. For SMC-R see [Config.WriteBuffer].
func (c *Conn) SetWriteBuffer(bytes int) error { return c.tcp.SetWriteBuffer(bytes) }
