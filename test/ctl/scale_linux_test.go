package ctl

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/smc"
	"github.com/smcnet/smcnet/status"
)

// A Crowd holds many connections in a peer.
type Crowd struct{ conns []net.Conn }

// A Call is exported for package rpc.
type Call struct {
	Address string
	N       int
}

func (c *Crowd) Dial(call Call, n *int) error {
	for *n = 0; *n < call.N; *n++ {
		conn, err := smc.Dial("tcp", call.Address)
		if err != nil {
			return err
		}
		c.conns = append(c.conns, conn)
	}
	return nil
}

func (c *Crowd) Listen(address string, bound *string) error {
	l, err := smc.Listen("tcp", address)
	if err != nil {
		return err
	}
	*bound = l.Addr().String()
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			c.conns = append(c.conns, conn)
		}
	}()
	return nil
}

// crowd returns a pair with n SMC-D connections.
func crowd(tb testing.TB, n int) *pair {
	p := pairIn(tb, status.SMCD, "SMC_RCVBUF=16k")
	require.NoError(tb, p.server.Call("Crowd.Listen", "127.0.0.1:0", &p.address))
	require.NoError(tb, p.client.Call("Crowd.Dial", Call{p.address, n}, new(int)))
	eventually(tb, "all are accepted", func() bool { return p.both().stats("").SMCD.Connections.Open == int64(2*n) })
	return p
}

func TestManyConnectionsAreListedOnceEach(t *testing.T) {
	t.Parallel()
	const n = 300
	inodes := map[uint64]bool{}
	for _, s := range crowd(t, n).both().sockets() {
		require.False(t, inodes[s.Inode])
		inodes[s.Inode] = true
	}
	require.Len(t, inodes, 2*n)
}

// BenchmarkList lists both ends of 10,000 connections, from smcctl's start to its exit.
func BenchmarkList(b *testing.B) {
	const n = 10_000
	o := crowd(b, n).both()
	for _, line := range []string{"smcctl ss", "smcctl ss -d", "smcctl ss --json", "smcctl stats"} {
		b.Run(line, func(b *testing.B) {
			o.TB = b
			var out string
			for b.Loop() {
				out = o.run(line)
			}
			if strings.Contains(line, " ss") {
				require.Equal(b, 2*n, strings.Count(out, "ACTIVE"))
			}
		})
	}
}
