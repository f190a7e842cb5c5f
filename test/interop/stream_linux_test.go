//go:build interop

package interop

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// testStreams runs the cases of data and closing, which hold for any two ends.
func testStreams(t *testing.T, near, far end) {
	for _, c := range []struct {
		name string
		test func(*testing.T, pair)
	}{
		{"we half close", func(t *testing.T, p pair) { p.echo(t, 1, 1_000_000) }},
		{"they half close", testTheyHalfClose},
		{"write, close and exit", testWriteAndExit},
		{"they write and close", testTheyWriteAndClose},
		{"we abort", testWeAbort},
		{"they abort", testTheyAbort},
	} {
		t.Run(c.name, func(t *testing.T) { bothWays(t, near, far, c.test) })
	}
}

func testTheyHalfClose(t *testing.T, p pair) {
	near, far := p.talk(t, "echo -c 2", "check -c 2 -n 30001 -w 97")
	requireSMCR(t, near, 2, 30001)
	requireSMCR(t, far, 2, 30001)
}

// All the data fits the reader's ring, so the writer is done long before it reads.
func testWriteAndExit(t *testing.T, p pair) {
	near, far := p.talk(t, "source -n 50000", "sink -d 1000")
	requireSMCR(t, near, 1, 0)
	requireSMCR(t, far, 1, 50000)
}

func testTheyWriteAndClose(t *testing.T, p pair) {
	near, far := p.talk(t, "sink -d 300", "source -n 300000")
	requireSMCR(t, near, 1, 300000)
	requireSMCR(t, far, 1, 0)
}

func testWeAbort(t *testing.T, p pair) {
	near, far := p.start(t, "abort", "check -n 1000")
	requireSMCR(t, near.Wait(t), 1, 0)
	requireReset(t, far.Result)
}

func testTheyAbort(t *testing.T, p pair) {
	near, far := p.start(t, "check -n 1000", "abort")
	requireSMCR(t, far.Wait(t), 1, 0)
	requireReset(t, near.Result)
}

func requireReset(t *testing.T, result func() (string, error)) {
	t.Helper()
	out, err := result()
	require.Error(t, err, out)
	require.Contains(t, out, " mode=SMC-R ")
	require.Contains(t, out, "onnection reset by peer")
}
