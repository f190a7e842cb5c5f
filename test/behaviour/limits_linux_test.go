package behaviour

import (
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/smc"
	"github.com/smcnet/smcnet/test/internal/peer"
)

func TestMemoryLimit(t *testing.T) {
	const limit = 2 * mib
	for _, capped := range []side{client, server} {
		t.Run(string(capped), func(t *testing.T) {
			eachSMC(t, func(s *setup) {
				s.configs[capped].MemoryLimit = limit
				l := s.listen()
				connect := func() map[side]net.Conn {
					c := map[side]net.Conn{client: s.keep(s.tryDial(l.Addr().String())), server: s.keep(l.Accept())}
					s.talk(c[client], c[server])
					return c
				}
				var held []map[side]net.Conn
				total, c := 0, connect()
				for ; s.checkMode(c[capped]) == nil; c = connect() {
					held, total = append(held, c), total+c[capped].(*smc.Conn).Info().ReadBuffer
					require.LessOrEqual(s, total, limit)
				}
				assert.Greater(s, total, limit/4)
				assert.Regexp(s, "memory", s.fellBack(c[client]))
				assert.Regexp(s, "memory", s.fellBack(c[server]))

				for _, c := range held {
					s.talk(c[client], c[server])
					require.NoError(s, errors.Join(c[client].Close(), c[server].Close()))
				}
				s.eventually("the memory is used again", func() bool { return s.checkMode(connect()[client]) == nil })
			})
		})
	}
}

// With one descriptor to spare TCP would work, so we must too, whichever step runs out.
func TestOutOfDescriptors(t *testing.T) {
	for _, short := range []side{client, server} {
		t.Run(string(short), func(t *testing.T) {
			eachSMC(t, func(s *setup) {
				for spare := 1; ; spare++ {
					require.Less(s, spare, 30, "SMC never had enough descriptors")
					p := map[side]*peer.Process{client: peer.Start(s.T, s.options(client)), server: peer.Start(s.T, s.options(server))}
					p[client].Listen(anyPort) // starts the stack
					address := p[server].Listen(anyPort)
					p[short].LeaveDescriptors(spare)
					a, b := p[client].Dial(address), p[server].Accept(address)
					s.Logf("%d spare: %v: %q, %q", spare, a.Mode, a.Fallback, b.Fallback)
					require.Equal(s, a.Mode, b.Mode)
					s.exchange(a, b)
					if a.Mode == s.mode {
						return
					}
					assert.Regexp(s, "descriptor|open files", map[side]string{client: a.Fallback, server: b.Fallback}[short])

					p[short].LeaveDescriptors(-1)
					s.eventually("SMC is back", func() bool { return p[client].Dial(address).Mode == s.mode })
					p[client].Kill()
					p[server].Kill()
				}
			})
		})
	}
}
