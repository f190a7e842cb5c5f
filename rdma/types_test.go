package rdma

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPSNWraps(t *testing.T) {
	for _, p := range []PSN{0, 1, 1 << 23, MaxPSN} {
		for _, n := range []int{-1 << 23, -1, 0, 1, 1<<23 - 1} {
			assert.LessOrEqual(t, p.Add(n), MaxPSN)
			assert.Equal(t, n, p.Add(n).Sub(p))
		}
	}
}

func TestMTUFor(t *testing.T) {
	for link, want := range map[int]int{0: 0, 335: 0, 336: 256, 1500: 1024, 4175: 2048, 4176: 4096, 65536: 4096} {
		assert.Equal(t, want, MTUFor(link).Bytes(), link)
	}
	assert.Equal(t, "1024", MTU(3).String())
	assert.Equal(t, "MTU(6)", MTU(6).String())
}

func TestGID(t *testing.T) {
	for addr, want := range map[string]string{"192.0.2.1": "::ffff:192.0.2.1", "2001:db8::1": "2001:db8::1"} {
		gid := GIDFromAddr(netip.MustParseAddr(addr))
		assert.Equal(t, want, gid.String())
		assert.Equal(t, addr, gid.Addr().String())
	}
}
