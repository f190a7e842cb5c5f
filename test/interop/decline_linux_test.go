//go:build interop

package interop

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

// requireFallback checks that the pair works as TCP, and what our end says of it.
func (p pair) requireFallback(t *testing.T, diagnosis uint32, kernelDeclined bool, words string) {
	t.Helper()
	near, far := p.talk(t, "check -n 100000", "echo -f")
	for _, out := range []string{near, far} {
		require.Contains(t, out, " mode=TCP ")
		require.Contains(t, out, " received=100000 ")
		require.Contains(t, out, fmt.Sprintf("=0x%08x", diagnosis))
	}
	require.Contains(t, near, fmt.Sprint("declined=", kernelDeclined))
	require.Contains(t, near, words)
}

func testDeclines(t *testing.T) {
	t.Run("EIDs differ", func(t *testing.T) {
		bothWays(t, software.with("SMC_UEID=OTHER"), kernel, func(t *testing.T, p pair) {
			if p.nearDials {
				p.requireFallback(t, 0x03030000, true, "the same SMC_UEID")
			} else {
				p.requireFallback(t, 0x03030008, false, "the same SMC_UEID")
			}
		})
	})
	t.Run("kernel has no EID", func(t *testing.T) {
		change(t, lab.Guest1, "smc-peer ueid -", "smc-peer ueid "+lab.UEID)
		bothWays(t, software, kernel, func(t *testing.T, p pair) { p.requireFallback(t, 0x03030000, true, "EID in common") })
	})
	t.Run("kernel has no device", func(t *testing.T) {
		change(t, lab.Guest1, "rdma link delete rxe0", "rdma link add rxe0 type rxe netdev eth0")
		bothWays(t, software, kernel, func(t *testing.T, p pair) {
			if p.nearDials {
				p.requireFallback(t, 0x03030002, true, "no usable RoCE device")
			} else {
				p.requireFallback(t, 0x03030000, true, "no device")
			}
		})
	})
	t.Run("IPv6", func(t *testing.T) {
		bothWays(t, software.overIPv6(), kernel.overIPv6(), func(t *testing.T, p pair) { p.requireFallback(t, 0x03030000, true, "no device") })
	})
	t.Run("UDP is blocked", func(t *testing.T) {
		dropRoCE(t, "")
		bothWays(t, software, kernel, func(t *testing.T, p pair) { p.requireFallback(t, 0x02010000, p.nearDials, "UDP ports 4791") })
	})
	t.Run("we have no PNET-ID", func(t *testing.T) {
		bothWays(t, software.with("SMC_PNET="), kernel, func(t *testing.T, p pair) {
			near, far := p.talk(t, "check", "echo -f")
			require.Contains(t, far, " mode=TCP ")
			require.Regexp(t, "mode=TCP .*PNET-ID", near)
			require.Contains(t, near, " received=1024 ")
		})
	})
}
