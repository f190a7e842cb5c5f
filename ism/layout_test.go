package ism

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

// Other releases rely on these numbers. Changing one needs a new formatVersion.
func TestLayoutOfVersion1(t *testing.T) {
	var h header
	var s signals
	require.Equal(t,
		[]uintptr{1, 0, 128, 256, 512, 131072, 0, 8, 128, 256, 8448},
		[]uintptr{
			formatVersion,
			unsafe.Offsetof(h.slot), unsafe.Offsetof(h.bell), unsafe.Offsetof(h.note), unsafe.Sizeof(h), dataOffset,
			unsafe.Offsetof(s.summary), unsafe.Offsetof(s.asleep), unsafe.Offsetof(s.cpu), unsafe.Offsetof(s.bitmap), unsafe.Sizeof(s),
		})
}
