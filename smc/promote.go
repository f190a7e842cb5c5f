package smc

import (
	"io"
	"net"
	"time"

	"github.com/smcnet/smcnet/status"
)

// A promotion carries the bytes of a fallback whose other end may run under
// smcrun. Such a connection starts as TCP, and moves to SMC-D once it is busy.
// Package promote describes the methods.
type promotion interface {
	io.ReadWriteCloser
	Hopeful() bool
	Forgo() bool
	StopWriting()
	SetReadDeadline(time.Time)
	SetWriteDeadline(time.Time)
	Describe(*status.Connection) bool
}

func (e *endpoint) readFallback(p []byte) (int, error) {
	if e.promotion == nil {
		return e.tcp.Read(p)
	}
	n, err := e.promotion.Read(p)
	return n, e.promotionError("read", err)
}

func (e *endpoint) writeFallback(p []byte) (int, error) {
	if e.promotion == nil {
		return e.tcp.Write(p)
	}
	n, err := e.promotion.Write(p)
	return n, e.promotionError("write", err)
}

func (e *endpoint) promotionError(op string, err error) error {
	if _, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost matters
		return err
	}
	return e.opError(op, op, err)
}

func (e *endpoint) closeFallback() error {
	if e.promotion == nil {
		return e.tcp.Close()
	}
	return e.promotion.Close()
}

// currentInfo is e.info, unless the connection has been promoted.
func (e *endpoint) currentInfo() Info {
	var d status.Connection
	switch {
	case e.promotion == nil || !e.promotion.Describe(&d):
		return e.info
	case d.Fallback != nil:
		return Info{Fallback: d.Fallback.Reason, Diagnosis: d.Fallback.Code}
	}
	return Info{Mode: ModeSMCD, ReadBuffer: d.Stream.ReadBuffer, PeerBuffer: d.Stream.PeerBuffer}
}

// copyPromotable copies through Read and Write for as long as either end is
// promoted or may soon be. Unless the copy is over, the caller goes on with the
// bare sockets, which keeps sendfile and splice.
func copyPromotable(w io.Writer, r io.Reader) (n int64, over bool, err error) {
	const slice = 4 << 20
	to, from := promotionOf(w), promotionOf(r)
	for !settled(to) || !settled(from) {
		k, err := copyPlain(w, io.LimitReader(r, slice))
		if n += k; k < slice || err != nil {
			return n, true, err
		}
	}
	return n, false, nil
}

// settled reports whether a connection is TCP for good, and makes it so if there is little hope.
func settled(p promotion) bool { return p == nil || !p.Hopeful() && p.Forgo() }

func promotionOf[T any](end T) promotion {
	if c, ok := any(end).(*Conn); ok {
		return c.promotion
	}
	return nil
}
