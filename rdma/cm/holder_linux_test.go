package cm

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzProcAddr(f *testing.F) {
	f.Add("0100007F:12B7")
	f.Add("0000000000000000FFFF00000100007F:12B7")
	f.Fuzz(func(t *testing.T, text string) {
		findSocket(text, netip.AddrPort{})
		a := parseProcAddr(text)
		require.False(t, a.Addr().Is4In6())
		require.True(t, a.IsValid() || a.Port() == 0)
	})
}
