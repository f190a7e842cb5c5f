//go:build interop && cgo && ibverbs

package interop

import (
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

// TestCard runs the stack on libibverbs, with the second guest's rxe as its card.
func TestCard(t *testing.T) {
	t.Parallel()
	card := ours("card", lab.Guest2, "eth0=LAB")
	lab.Run(t, lab.Options{Guests: 2}, func(t *testing.T) {
		run := func(name string, test func(*testing.T)) {
			t.Run(name, func(t *testing.T) {
				before := cardMessages(t)
				test(t)
				require.Greater(t, cardMessages(t), before, "the card was not used")
			})
		}
		run("kernel", func(t *testing.T) { testStreams(t, card, kernel) })
		run("software", func(t *testing.T) { testStreams(t, card.byDiscovery(), software.byDiscovery()) })
		run("behaviour suite", func(t *testing.T) {
			suite := filepath.Join(lab.Dir(), "behaviour.test")
			lab.Host.Run(t, "go test -c -tags ibverbs -o "+suite+" ../behaviour")
			// With eth0 on the PNET of lo, the card is preferred for loopback too.
			out := lab.Guest2.Run(t, "cp "+suite+" /tmp/suite && SMC_MODES=smcr SMC_PNET=eth0=TEST /tmp/suite -test.v -test.run "+
				lab.Quote("^Test("+strings.Join(behaviourCases, "|")+")$"))
			for _, name := range behaviourCases {
				require.Regexp(t, "--- PASS: Test"+name+`(/\S+)?/smcr `, out)
			}
		})
	})
}

// behaviourCases are those about data and closing that suit an emulated processor.
var behaviourCases = []string{
	"CloseGivesDataThenEOF", "CloseBeforeAnyData", "HalfClose", "CloseRead", "CloseWakesOurBlockedCalls",
	"ResetComesOnceAfterTheData", "ResetWakesAWrite", "WriteToAClosedPeer", "SizesAroundTheRing",
	"PeerClosesAndExits", "PeerDiesAfterWriting",
}

// cardMessages returns the number of SENDs that the card has received.
func cardMessages(t *testing.T) int {
	_, rest, _ := strings.Cut(lab.Guest2.Run(t, "rdma stat show link rxe0/1"), "rdma_recvs ")
	n, err := strconv.Atoi(strings.TrimSpace(rest))
	require.NoError(t, err)
	return n
}
