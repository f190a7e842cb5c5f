//go:build apps

package apps

import (
	"encoding/json"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/smc"
	"github.com/smcnet/smcnet/status"
)

func TestCheckedAndCountedBySmcctl(t *testing.T) {
	sandbox(t, func(t *testing.T) {
		server := startRedis(t, wrapped())
		smcctl := bin("smcctl") + " --pid " + strconv.Itoa(server.Process.Pid)
		assert.Regexp(t, `(?s)runs under smcrun.*Success, using SMC-D`, plain.run(t, smcctl+" check "+address))
		other := plain.with("env", "SMC_UEID=OTHER").start(t, smcctl+" check "+address)
		assert.Equal(t, 3, other.status())
		assert.Contains(t, other.output(), "export SMC_UEID=SMCNET")

		c, err := smc.Dial("tcp", address)
		require.NoError(t, err)
		defer c.Close()
		var before, after status.Stats
		read := func(s *status.Stats) {
			require.NoError(t, json.Unmarshal([]byte(plain.run(t, smcctl+" stats --json")), s))
		}
		eventually(t, "both rings are used", func() bool {
			ping(t, c, 100)
			read(&before)
			return before.SMCD.Traffic.Tx.Bytes > 0 && before.SMCD.Traffic.Rx.Bytes > 0
		})
		ping(t, c, 10)
		read(&after)
		assert.EqualValues(t, 1, after.SMCD.Connections.Open)
		assert.EqualValues(t, 10*len("PING\r\n"), after.SMCD.Traffic.Rx.Bytes-before.SMCD.Traffic.Rx.Bytes)
		assert.EqualValues(t, 10*len("+PONG\r\n"), after.SMCD.Traffic.Tx.Bytes-before.SMCD.Traffic.Tx.Bytes)
	})
}
