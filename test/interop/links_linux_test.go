//go:build interop

package interop

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/smc"
	"github.com/smcnet/smcnet/test/lab"
)

// A session is a stack in this process, for tests that act while connections are open.
type session struct {
	stack *smc.Stack
	dials bool
}

func newSession(t *testing.T, p pair) session {
	stack, err := smc.NewStack(smc.Config{TCPOption: true, UEIDs: []string{lab.UEID}, PNET: map[string]string{lab.HostInterface: "LAB"}})
	require.NoError(t, err)
	s := session{stack, p.nearDials}
	t.Cleanup(func() { s.close(t) })
	return s
}

func (s session) close(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	assert.NoError(t, s.stack.Close(ctx))
}

// connect returns n SMC-R connections whose other ends the kernel's job echoes.
func (s session) connect(t *testing.T, n int) (conns []*smc.Conn, job *lab.Job) {
	t.Helper()
	var next func() (net.Conn, error)
	if role := fmt.Sprint("echo -c ", n); s.dials {
		var address string
		job, address = kernel.serve(t, role)
		dialer := smc.Dialer{Stack: s.stack, Timeout: patience}
		next = func() (net.Conn, error) { return dialer.Dial("tcp", strings.Replace(address, " ", ":", 1)) }
	} else {
		port := newPort()
		l, err := (&smc.ListenConfig{Stack: s.stack}).Listen(t.Context(), "tcp", fmt.Sprint(":", port))
		require.NoError(t, err)
		defer l.Close()
		require.NoError(t, l.(*smc.Listener).SetDeadline(time.Now().Add(patience)))
		job, next = kernel.start(t, "dial %v %d %s", lab.HostIPv4(0), port, role), l.Accept
	}
	for range n {
		c, err := next()
		require.NoError(t, err)
		conn := c.(*smc.Conn)
		require.Equal(t, smc.ModeSMCR, conn.Info().Mode, conn.Info().Fallback)
		require.NoError(t, c.SetDeadline(time.Now().Add(4*patience)))
		conns = append(conns, conn)
	}
	job.Await(t, fmt.Sprintf("conn=%d mode=SMC-R", n))
	return conns, job
}

// bounce sends the next n bytes of a stream, and checks their echo.
func bounce(c *smc.Conn, stream *checker, n int) error {
	if _, err := writePattern(c, stream.offset, n, maxChunk); err != nil {
		return err
	}
	_, err := io.CopyN(stream, c, int64(n))
	return err
}

// finish closes a connection in order, and checks that nothing more arrives.
func finish(c *smc.Conn) error {
	err := c.CloseWrite()
	if n, readErr := c.Read(make([]byte, 1)); !errors.Is(readErr, io.EOF) {
		err = fmt.Errorf("%d bytes and %w in place of EOF", n, readErr)
	}
	return errors.Join(err, c.Close())
}

// keepBusy keeps data in flight on the connections. The result finishes them.
func keepBusy(t *testing.T, conns []*smc.Conn) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var all sync.WaitGroup
	for _, c := range conns {
		all.Go(func() {
			var stream checker
			for last := false; !last; {
				last = ctx.Err() != nil
				if !assert.NoError(t, bounce(c, &stream, 3000)) {
					return
				}
				time.Sleep(100 * time.Millisecond) // or the guest has no time for our commands
			}
			assert.NoError(t, finish(c))
		})
	}
	t.Cleanup(all.Wait)
	return func() { cancel(); all.Wait() }
}

// awaitLinks waits until the kernel's links are active and just those given, each
// as the last bytes of its two addresses.
func awaitLinks(t *testing.T, pattern string) {
	t.Helper()
	awaitKernel(t, fmt.Sprintf(`[[ $(smc-peer links | sed -E 's/.*state=active dev=(\w+) .*c000:020(.)$/\1-\2/' | sort | xargs) =~ ^%s$ ]]`, pattern))
}

const symmetric = "(rxe0-1.rxe1-2|rxe0-2.rxe1-1)"

func testFailover(t *testing.T, p pair) {
	s := newSession(t, p)
	conns, job := s.connect(t, 4)
	stop := keepBusy(t, conns)
	awaitLinks(t, symmetric)
	for _, fault := range []struct {
		machine        lab.Guest
		do, left, undo string
	}{
		{lab.Guest1, "ip link set eth0 down", "rxe1-.(.rxe1-.)?", "ip link set eth0 up"},
		{lab.Guest1, "ip link set eth1 down", "rxe0-.(.rxe0-.)?", "ip link set eth1 up"},
		{lab.Host, "ip addr del 192.0.2.2/24 dev lab0", "rxe.-1(.rxe.-1)?", "ip addr replace 192.0.2.2/24 dev lab0"},
	} {
		t.Log(fault.do)
		change(t, fault.machine, fault.do, fault.undo)
		awaitLinks(t, fault.left)
		fault.machine.Run(t, fault.undo)
		awaitLinks(t, symmetric)
	}
	stop()
	job.Wait(t)
	s.close(t)
}

// testLinkEvery makes the kernel test its new links at that interval.
func testLinkEvery(t *testing.T, seconds int) {
	const setting = " >/proc/sys/net/smc/smcr_testlink_time"
	change(t, lab.Guest1, fmt.Sprint("echo ", seconds, setting), "echo 30"+setting)
}

// Linux ends a link whose TEST LINK goes unanswered.
func testIdle(t *testing.T, p pair) {
	testLinkEvery(t, 1)
	s := newSession(t, p)
	conns, job := s.connect(t, 1)
	var stream checker
	require.NoError(t, bounce(conns[0], &stream, 1000))
	awaitKernel(t, `sends() { rdma stat show link rxe0/1 | grep -o 'rdma_recvs [0-9]*' | cut -c12-; }
		: "${before:=$(sends)}"; (($(sends) >= before + 3))`)
	require.NoError(t, bounce(conns[0], &stream, 1000))
	require.NoError(t, finish(conns[0]))
	requireSMCR(t, job.Wait(t), 1, 2000)
	s.close(t)
}

// The kernel still has the old link group when we return, and loses it by TEST LINK.
func testWeRestart(t *testing.T, p pair) {
	testLinkEvery(t, 3)
	near, far := p.start(t, "echo", "echo")
	near.Await(t, "mode=SMC-R")
	far.Await(t, "mode=SMC-R")
	near.Signal(t, syscall.SIGKILL)
	require.Contains(t, p.echo(t, 2, 100_000), "first=true")
	out, err := far.Result()
	require.EqualError(t, err, "exit status 1", out)
}

// The kernel loses its state without a word, as in a crash.
func testKernelRestarts(t *testing.T, p pair) {
	s := newSession(t, p)
	old, job := s.connect(t, 1)
	require.NoError(t, bounce(old[0], new(checker), 1000))
	lab.Guest1.Run(t, "modprobe sch_netem && tc qdisc add dev eth0 root netem loss 100%")
	job.Signal(t, syscall.SIGKILL)
	lab.Guest1.Run(t, `set -e; rdma link delete rxe0; ss -K dst 192.0.2.1 >/dev/null
		until [[ $(</sys/module/smc/refcnt) == 1 ]]; do ((SECONDS < 20)); sleep 0.1; done
		rmmod smc_diag smc; modprobe smc_diag; smc-peer ueid `+lab.UEID+`
		rdma link add rxe0 type rxe netdev eth0; tc qdisc del dev eth0 root`)

	conns, job := s.connect(t, 1)
	require.True(t, conns[0].Info().FirstContact)
	require.NoError(t, bounce(conns[0], new(checker), 50_000))
	require.NoError(t, finish(conns[0]))
	requireSMCR(t, job.Wait(t), 1, 50_000)

	// TCP's keep-alive finds the old connection dead, as it would without SMC.
	require.NoError(t, old[0].SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second}))
	_, err := old[0].Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
	_ = old[0].Close()
	s.close(t)
}
