// Package rmb manages receive buffers. A region (an RMB for SMC-R, a DMB for
// SMC-D) holds several elements of one size class, and each element is the
// ring of one connection.
package rmb

import "math/bits"

// Rings come in size classes: the powers of two from MinSize to MaxSize.
const (
	MinSize = 16 << 10
	MaxSize = 64 << 20
)

// SizeClass returns the smallest class that holds n bytes, or the largest one.
func SizeClass(n int) int {
	return 1 << bits.Len(uint(min(max(n, MinSize), MaxSize)-1))
}

// A Ring is the data area of an element. Its length need not be a power of two.
type Ring []byte

// CopyOut fills p from the ring, starting at offset and wrapping at the end.
// p must not be longer than the ring.
func (r Ring) CopyOut(p []byte, offset uint32) {
	if n := copy(p, r[offset:]); n < len(p) {
		copy(p[n:], r)
	}
}
