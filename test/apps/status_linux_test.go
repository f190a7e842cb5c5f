//go:build apps

package apps

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/smc"
	"github.com/smcnet/smcnet/status"
)

// connections returns what smcctl ss lists for a process.
func connections(t *testing.T, c *process) (list []status.Connection) {
	require.NoError(t, json.Unmarshal([]byte(plain.run(t, bin("smcctl")+" ss --json --pid "+strconv.Itoa(c.Process.Pid))), &list))
	return list
}

func TestListedBySmcctl(t *testing.T) {
	sandbox(t, func(t *testing.T) {
		server := startRedis(t, wrapped())
		talk := func(dial func(string, string) (net.Conn, error), requests int) net.Conn {
			c, err := dial("tcp", address)
			require.NoError(t, err)
			t.Cleanup(func() { c.Close() })
			ping(t, c, requests)
			return c
		}
		listed := func(c net.Conn) (status.Connection, bool) {
			list := connections(t, server)
			i := slices.IndexFunc(list, func(l status.Connection) bool { return l.Remote.String() == c.LocalAddr().String() })
			if i < 0 {
				return status.Connection{}, false
			}
			require.Equal(t, server.Process.Pid, list[i].Holder)
			return list[i], true
		}
		quiet, alone, paired := talk(net.Dial, 1), talk(net.Dial, 100), talk(smc.Dial, 1)
		eventually(t, "the ring is used", func() bool {
			ping(t, paired, 100)
			c, _ := listed(paired)
			return c.Mode == status.SMCD && c.Stream.Rx.Producer.Offset > 0 && c.Stream.Tx.Producer.Offset > 0
		})
		ours := smc.Snapshot().Connections[0]
		require.Equal(t, status.SMCD, ours.Mode)
		theirs, _ := listed(paired)
		require.Equal(t, [2]uint64{ours.Sent, ours.Received}, [2]uint64{theirs.Received, theirs.Sent})
		for c, reason := range map[net.Conn]string{quiet: "under 64 calls", alone: "made no offer"} {
			row, _ := listed(c)
			require.Equal(t, status.TCP, row.Mode)
			require.Contains(t, row.Fallback.Reason, reason)
		}
		for _, c := range []net.Conn{quiet, alone, paired} {
			c.Close()
		}
		eventually(t, "nothing is listed", func() bool { return len(connections(t, server)) == 0 })
	})
}

func ping(t *testing.T, redis net.Conn, times int) {
	answer := make([]byte, len("+PONG\r\n"))
	for range times {
		_, err := io.WriteString(redis, "PING\r\n")
		require.NoError(t, err)
		_, err = io.ReadFull(redis, answer)
		require.NoError(t, err)
		require.Equal(t, "+PONG\r\n", string(answer))
	}
}

func TestIdleConnectionsCostNothing(t *testing.T) {
	sandbox(t, func(t *testing.T) {
		const count = 1000
		server := startRedis(t, wrapped())
		wrapped().start(t, python+" testdata/idle.py "+strconv.Itoa(count)).await("idle")
		list := connections(t, server)
		require.Len(t, slices.DeleteFunc(list, func(c status.Connection) bool { return c.Mode != status.SMCD }), count)
		time.Sleep(time.Second)
		const period = 3 * time.Second
		before := cpuTime(t)
		time.Sleep(period)
		used := cpuTime(t) - before
		t.Logf("redis, its client and their brokers used %v in %v", used, period)
		require.Less(t, used, period/50)
	})
}

// cpuTime sums over the threads of the sandbox's other processes.
func cpuTime(t *testing.T) (sum time.Duration) {
	for _, pid := range processes("") {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		require.NoError(t, err)
		for _, thread := range threads {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
			require.NoError(t, err)
			ns, _ := strconv.ParseInt(strings.Fields(string(stat))[0], 10, 64)
			sum += time.Duration(ns)
		}
	}
	require.Positive(t, sum)
	return sum
}
