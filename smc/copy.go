package smc

import (
	"io"
	"runtime"
	"sync"
)

const copyBufferLen = 64 << 10

var copyBuffers = sync.Pool{New: func() any { return new([copyBufferLen]byte) }}

// ReadFrom implements [io.ReaderFrom]. A fallback keeps sendfile and splice.
func (c *Conn) ReadFrom(r io.Reader) (n int64, err error) {
	defer runtime.KeepAlive(c)
	if c.stream != nil {
		n, err = copyPlain(c, r)
		return n, c.opError("readfrom", "read", err)
	}
	tried, over, err := copyPromotable(c, r)
	if over {
		return tried, c.opError("readfrom", "read", err)
	}
	defer func() { n += tried }()
	if from, ok := r.(*Conn); ok && from.stream == nil {
		defer runtime.KeepAlive(from)
		defer func() { from.count(&from.plain.received, n) }()
		r = from.tcp
	}
	defer func() { c.count(&c.plain.sent, n) }()
	return c.tcp.ReadFrom(r)
}

// WriteTo implements [io.WriterTo]. A fallback keeps splice.
func (c *Conn) WriteTo(w io.Writer) (n int64, err error) {
	defer runtime.KeepAlive(c)
	if c.stream != nil {
		n, err = copyPlain(w, c)
		return n, c.opError("writeto", "write", err)
	}
	tried, over, err := copyPromotable(w, c)
	if over {
		return tried, c.opError("writeto", "write", err)
	}
	defer func() { n += tried }()
	if to, ok := w.(*Conn); ok && to.stream == nil {
		defer runtime.KeepAlive(to)
		defer func() { to.count(&to.plain.sent, n) }()
		w = to.tcp
	}
	defer func() { c.count(&c.plain.received, n) }()
	return c.tcp.WriteTo(w)
}

// copyPlain hides ReadFrom and WriteTo from io.CopyBuffer, which would call us again.
func copyPlain(w io.Writer, r io.Reader) (int64, error) {
	buf := copyBuffers.Get().(*[copyBufferLen]byte)
	defer copyBuffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, buf[:])
}
