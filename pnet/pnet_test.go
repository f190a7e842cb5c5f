package pnet

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCheck(t *testing.T) {
	e, err := Entry{ID: " net1", Interface: "eth0 ", Device: "0000:00:01.0"}.Check()
	require.NoError(t, err)
	require.Equal(t, Entry{"NET1", "eth0", "0000:00:01.0", 1}, e)
	for bad, want := range map[Entry]string{
		{Interface: "eth0"}:                        "not a PNET-ID",
		{ID: "A"}:                                  "needs an interface or a device",
		{ID: "A", Interface: "a b"}:                "not an interface name",
		{ID: "A", Interface: "eth0", Port: 1}:      "a port needs a device",
		{ID: "A", Device: "rxe0", Port: 3}:         "neither 1 nor 2",
		{ID: "A", Device: strings.Repeat("d", 64)}: "not a device name",
	} {
		_, err := bad.Check()
		require.ErrorContains(t, err, want)
	}
}

// These names outlive the build that wrote them.
func TestAltNames(t *testing.T) {
	for name, want := range map[string]Entry{
		"smc-pnet.NET1.if.eth0.5":    {ID: "NET1", Interface: "eth0.5"},
		"smc-pnet.NET1.port2.mlx5_0": {ID: "NET1", Device: "mlx5_0", Port: 2},
	} {
		require.Equal(t, name, altName(want, false))
		got, ok := parseAltName(name, "lo")
		require.True(t, ok)
		require.Equal(t, want, got)
	}
	own := Entry{ID: "NET1", Interface: "eth0"}
	require.Regexp(t, `^smc-pnet\.NET1\.self\.\w{8}$`, altName(own, true))
	got, _ := parseAltName(altName(own, true), "eth0")
	require.Equal(t, own, got)

	for _, name := range []string{"enp0s1", "smc-pnet.changed", "smc-pnet..self.X", "smc-pnet.A.port3.x", "smc-pnet.A.if.", "A.if.eth0"} {
		_, ok := parseAltName(name, "eth0")
		require.False(t, ok, name)
	}
	const altIfNameSize = 128
	longest := Entry{ID: strings.Repeat("A", maxID), Device: strings.Repeat("d", maxDeviceName), Port: 1}
	require.Less(t, len(altName(longest, false)), altIfNameSize)
}

func FuzzAltName(f *testing.F) {
	f.Add("smc-pnet.NET1.port1.rxe0")
	f.Add("smc-pnet.NET1.if.eth0")
	f.Fuzz(func(t *testing.T, name string) {
		if e, ok := parseAltName(name, "lo"); ok {
			again, _ := parseAltName(altName(e, false), "lo")
			require.Equal(t, e, again)
		}
	})
}
