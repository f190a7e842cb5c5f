//go:build interop

package rping

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Options{}) }

const guest = lab.Guest1

var build = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("SMCCTL"); path != "" {
		return path, nil
	}
	path := filepath.Join(lab.Dir(), "smcctl")
	if out, err := exec.Command("go", "build", "-o", path, "github.com/smcnet/smcnet/cmd/smcctl").CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w: %s", err, out)
	}
	return path, nil
})

// ping returns a command whose timeout only turns a hang into a failure.
func ping(t *testing.T, args string) *exec.Cmd {
	path, err := build()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, path, strings.Fields("ping --json --trace -W 60 "+args)...)
}

type result struct {
	OK              bool
	Error           string
	Rounds          int
	MTU             int
	WorkingMTU      int `json:"working_mtu"`
	Retransmissions int
	Duplicates      int
}

func decode(t *testing.T, stdout []byte) (r result) {
	t.Helper()
	t.Logf("%s", stdout)
	require.NoError(t, json.Unmarshal(stdout, &r))
	return r
}

// client runs smcctl ping, and returns its result and its trace.
func client(t *testing.T, args string) (result, string) {
	t.Helper()
	var trace strings.Builder
	cmd := ping(t, "-i 0 "+args)
	cmd.Stderr = &trace
	out, err := cmd.Output()
	t.Logf("\n%s", &trace)
	r := decode(t, out)
	require.Equal(t, r.OK, err == nil, "%v", err)
	return r, trace.String()
}

// server starts smcctl ping -s, and returns a function that waits for its result.
func server(t *testing.T) (wait func() result) {
	t.Helper()
	var stdout bytes.Buffer
	cmd := ping(t, "-s --once")
	cmd.Stdout = &stdout
	pipe, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	stderr := bufio.NewReader(pipe)
	reap := sync.OnceValue(func() error {
		trace, _ := io.ReadAll(stderr)
		t.Logf("\n%s", trace)
		return cmd.Wait()
	})
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGKILL) // it may have exited
		_ = reap()
	})
	line, _ := stderr.ReadString('\n')
	require.Contains(t, line, "listening")
	return func() result {
		assert.NoError(t, reap())
		return decode(t, stdout.Bytes())
	}
}

// kernelServer starts rping -s and waits until it listens.
func kernelServer(t *testing.T, addr netip.Addr, size int) *lab.Job {
	job := guest.Start(t, fmt.Sprintf(`rping -s -v -V -a %v -S %d &
		until rdma resource show cm_id | grep -q "state LISTEN .*pid $! "; do sleep 0.1; done; echo listening; wait $!`, addr, size))
	job.Await(t, "listening")
	return job
}

func toKernel(t *testing.T, addr netip.Addr, count, size int) result {
	job := kernelServer(t, addr, size)
	r, _ := client(t, fmt.Sprintf("-C %d -S %d %v", count, size, addr))
	require.True(t, r.OK)
	assert.Equal(t, count, r.Rounds)
	assert.Contains(t, job.Wait(t), fmt.Sprintf("server ping data: rdma-ping-%d: ", count-1))
	return r
}

func fromKernel(t *testing.T, addr netip.Addr, count, size int) result {
	wait := server(t)
	out := guest.Run(t, fmt.Sprintf("rping -c -v -V -a %v -C %d -S %d", addr, count, size))
	// rping exits with 0 after any disconnection, so count what it has verified.
	assert.Equal(t, count, strings.Count(out, "ping data: rdma-ping-"))
	r := wait()
	require.True(t, r.OK)
	assert.Equal(t, count, r.Rounds)
	return r
}

// eachWay runs a ping in both roles, over both IP versions.
func eachWay(t *testing.T, count, size int) (results []result) {
	for _, way := range []struct {
		name string
		run  func(*testing.T, netip.Addr, int, int) result
		addr netip.Addr
	}{
		{"client/IPv4", toKernel, guest.IPv4(0)},
		{"client/IPv6", toKernel, guest.IPv6(0)},
		{"server/IPv4", fromKernel, lab.HostIPv4(0)},
		{"server/IPv6", fromKernel, lab.HostIPv6(0)},
	} {
		t.Run(way.name, func(t *testing.T) {
			r := way.run(t, way.addr, count, size)
			assert.Equal(t, 1024, r.MTU)
			assert.Equal(t, 1024, r.WorkingMTU)
			results = append(results, r)
		})
	}
	return results
}

func TestSmall(t *testing.T) { eachWay(t, 10, 64) }
func TestLarge(t *testing.T) { eachWay(t, 3, 65535) }

func host(t *testing.T, command string) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", command).CombinedOutput()
	require.NoError(t, err, "%s: %s", command, out)
}

// drop discards the RoCE packets that match an nftables expression, both ways.
// It spares the DREQ, which Linux does not repeat once rping has exited.
func drop(t *testing.T, match string) {
	const dreq = "@th,64,8 0x64 @th,352,16 0x15" // the opcode of a datagram, and the attribute
	t.Cleanup(func() { host(t, "nft delete table inet rping") })
	host(t, "nft add table inet rping")
	for _, hook := range []string{"prerouting", "postrouting"} {
		host(t, fmt.Sprintf(`nft 'add chain inet rping %[1]s { type filter hook %[1]s priority 0; }
			add rule inet rping %[1]s udp dport 4791 %[3]s accept
			add rule inet rping %[1]s udp dport 4791 %[2]s drop'`, hook, match, dreq))
	}
}

func TestLoss(t *testing.T) {
	drop(t, "numgen random mod 100 < 5")
	repeats := 0
	for _, r := range eachWay(t, 8, 2000) {
		repeats += r.Retransmissions + r.Duplicates
	}
	assert.NotZero(t, repeats)
}

func TestNarrowPath(t *testing.T) {
	drop(t, "udp length > 700")
	assert.Equal(t, 512, toKernel(t, guest.IPv4(0), 1, 64).WorkingMTU)
}

func TestKernelRejects(t *testing.T) {
	for _, addr := range []netip.Addr{guest.IPv4(0), guest.IPv6(0)} {
		r, trace := client(t, fmt.Sprintf("-p 9 %v", addr))
		assert.Contains(t, r.Error, "rejected: nothing listens on that port (reason 8)")
		assert.Contains(t, trace, fmt.Sprintf("from %v: REJ", addr))
	}
}

func TestWeReject(t *testing.T) {
	server(t)
	out, err := guest.Start(t, fmt.Sprintf("rping -c -C 1 -p 9 -a %v", lab.HostIPv4(0))).Result()
	assert.Error(t, err)
	assert.Contains(t, out, "RDMA_CM_EVENT_REJECTED, error 8")
}
