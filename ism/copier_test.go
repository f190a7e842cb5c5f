package ism

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCopierAtEveryAlignment(t *testing.T) {
	src := make([]byte, minBypass+3*cacheLine)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for offset := range cacheLine + 1 {
		for extra := range cacheLine + 1 {
			p := src[extra/2:][:minBypass+extra]
			want, got := make([]byte, len(src)), make([]byte, len(src))
			copy(want[offset:], p)
			c := copier{credit: len(p)}
			c.copy(got[offset:], p)
			require.True(t, bytes.Equal(want, got), "%d bytes at %d", len(p), offset)
			require.Equal(t, canBypass, c.credit == 0)
		}
	}
}
