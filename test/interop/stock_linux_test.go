//go:build interop

package interop

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

// TestStock has the software device meet Debian's kernel, in SMC-R v2.1, with
// one card on each side.
func TestStock(t *testing.T) {
	t.Parallel()
	lab.Run(t, lab.Options{}, func(t *testing.T) {
		testStreams(t, software, kernel)
		run := func(name string, test func(*testing.T, pair)) {
			t.Run(name, func(t *testing.T) { bothWays(t, software, kernel, test) })
		}
		run("50 MB each way", func(t *testing.T, p pair) { p.echo(t, 1, 50_000_000) })
		run("300 connections", func(t *testing.T, p pair) {
			require.Equal(t, 2, strings.Count(p.echo(t, 300, 3000), "first=true"), "link groups")
		})
		run("urgent data", func(t *testing.T, p pair) {
			near, _ := p.talk(t, "sink", "source -u -n 20000 -w 1000")
			requireSMCR(t, near, 1, 20000)
		})
		run("loss", testLoss)
		run("idle", testIdle)
		run("we restart", testWeRestart)
		run("kernel restarts", testKernelRestarts)
		t.Run("declines", testDeclines)
		t.Run("silent clients", testSilentClients)
	})
}

// TestTwoCards is the same kernel with two cards, and us with two addresses.
func TestTwoCards(t *testing.T) {
	t.Parallel()
	lab.Run(t, lab.Options{NICs: 2}, func(t *testing.T) {
		t.Run("failover", func(t *testing.T) { bothWays(t, software, kernel, testFailover) })
		t.Run("smcctl pnet", testKernelUsesOurPNET)
	})
}

// Left to itself the kernel would use both cards, and rxe0 first.
func testKernelUsesOurPNET(t *testing.T) {
	smcctl := filepath.Join(lab.Dir(), "smcctl")
	lab.Host.Run(t, "go build -o "+smcctl+" ../../cmd/smcctl")
	change(t, lab.Guest1, smcctl+" pnet add NET1 -I eth0 -D rxe1", smcctl+" pnet flush")
	bothWays(t, software, kernel, func(t *testing.T, p pair) {
		s := newSession(t, p)
		conns, job := s.connect(t, 1)
		awaitLinks(t, "rxe1-.(.rxe1-.)?")
		require.NoError(t, bounce(conns[0], new(checker), 1000))
		require.NoError(t, finish(conns[0]))
		requireSMCR(t, job.Wait(t), 1, 1000)
		s.close(t)
	})
}

// TestPatched meets the rebuilt module, which has an ISM device and can do SMC-R v1.
func TestPatched(t *testing.T) {
	t.Parallel()
	lab.Run(t, lab.Options{NICs: 2, Patched: true}, func(t *testing.T) {
		contacts := func(t *testing.T, p pair) {
			out := p.echo(t, 3, 200_000)
			require.Equal(t, 1, strings.Count(out, "first=true"), out)
		}
		t.Run("kernel offers SMC-D", func(t *testing.T) { bothWays(t, software, kernel, contacts) })
		t.Run("smcctl", testSmcctl)

		lab.Guest1.Run(t, "smc-peer ueid -") // which leaves only v1
		t.Run("v1", func(t *testing.T) {
			t.Run("first and subsequent contact", func(t *testing.T) { bothWays(t, software, kernel, contacts) })
			t.Run("IPv6", func(t *testing.T) { bothWays(t, software.overIPv6(), kernel.overIPv6(), contacts) })
			t.Run("failover", func(t *testing.T) { bothWays(t, software, kernel, testFailover) })
		})
	})
}

// dropRoCE makes the kernel's guest drop the RoCE packets that arrive and match.
func dropRoCE(t *testing.T, match string) {
	change(t, lab.Guest1, `modprobe -a nf_tables nft_numgen
		nft "add table inet test; add chain inet test in { type filter hook input priority 0; }
			add rule inet test in udp dport 4791 `+match+` drop"`, "nft delete table inet test")
}

// There is one connection, because rxe fails a queue pair that retransmits
// while the memory of another is being registered.
func testLoss(t *testing.T, p pair) {
	dropRoCE(t, "numgen random mod 100 < 2")
	change(t, lab.Guest1, "modprobe sch_netem; tc qdisc add dev eth0 root netem loss 2%", "tc qdisc del dev eth0 root")
	p.echo(t, 1, 1_000_000)
}
