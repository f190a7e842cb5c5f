// Package cdc holds the Connection Data Control protocol of RFC 7609: the
// cursors and flags that two ends exchange, the SMC-R and SMC-D forms of the
// message that carries them, and the rules for closing. It does no I/O.
package cdc

import "fmt"

// A Cursor is a position in a ring (RFC 7609, 4.3). As in Linux, offsets start
// at zero and every byte of the ring is usable: equal offsets mean an empty
// ring if the wrap counts are equal too, and a full one otherwise.
type Cursor struct {
	Wrap   uint16
	Offset uint32
}

// Advance returns the cursor n bytes further on in a ring of the given size.
// n must not exceed size.
func (c Cursor) Advance(n, size uint32) Cursor {
	c.Offset += n
	if c.Offset >= size {
		c.Offset -= size
		c.Wrap++
	}
	return c
}

// Distance returns how far to is ahead of c. It reports false if either lies
// outside the ring, or if to is behind c or more than one ring ahead, so it is
// the whole check for a cursor that came from a peer.
func (c Cursor) Distance(to Cursor, size uint32) (uint32, bool) {
	switch {
	case c.Offset >= size || to.Offset >= size:
	case to.Wrap == c.Wrap && to.Offset >= c.Offset:
		return to.Offset - c.Offset, true
	case to.Wrap == c.Wrap+1 && to.Offset <= c.Offset:
		return size - c.Offset + to.Offset, true
	}
	return 0, false
}

// String formats the cursor as smcss does.
func (c Cursor) String() string { return fmt.Sprintf("%04x:%08x", c.Wrap, c.Offset) }
