package cdc

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

// cursorAt is the naive model: a position is the count of all bytes so far.
func cursorAt(position uint64, size uint32) Cursor {
	return Cursor{uint16(position / uint64(size)), uint32(position % uint64(size))}
}

func TestCursorAgainstByteCounts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 7609))
	for _, size := range []uint32{1, 7, 16352, 16384, 512 << 20} {
		var c Cursor
		var position uint64
		for position/uint64(size) < 1<<16+10 { // past the end of the wrap count
			n := random.Uint32N(size + 1)
			c, position = c.Advance(n, size), position+uint64(n)
			if c != cursorAt(position, size) {
				t.Fatalf("size %d, position %d: got %v", size, position, c)
			}

			gap := random.Int64N(6*int64(size)) - 3*int64(size)
			if int64(position)+gap < 0 {
				continue
			}
			got, ok := c.Distance(cursorAt(uint64(int64(position)+gap), size), size)
			if valid := gap >= 0 && gap <= int64(size); ok != valid || ok && int64(got) != gap {
				t.Fatalf("size %d, from %v, gap %d: got %d, %v", size, c, gap, got, ok)
			}
		}
	}
}

func TestCursorExamples(t *testing.T) {
	require.Equal(t, Cursor{0, 616}, Cursor{65535, 16000}.Advance(1000, 16384))
	require.Equal(t, Cursor{1, 648}, Cursor{0, 16000}.Advance(1000, 16352))
	require.Equal(t, "0001:00000288", Cursor{1, 648}.String())

	_, ok := Cursor{}.Distance(Cursor{0, 16384}, 16384)
	require.False(t, ok, "an offset never equals the size")
	_, ok = Cursor{0, 20000}.Distance(Cursor{1, 0}, 16384)
	require.False(t, ok, "the first cursor may be the peer's too")
}
