package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/pnet"
)

func runPNET(t *testing.T, wantStatus int, line string) string {
	t.Helper()
	var out strings.Builder
	status := run(t.Context(), strings.Fields("pnet "+line), &out, &out)
	require.Equal(t, wantStatus, status, "%s: %s", line, out.String())
	return out.String()
}

func TestPNETUsage(t *testing.T) {
	for line, want := range map[string]string{
		"ad":                      "not one of add, show",
		"add -I eth0":             "needs a PNET-ID",
		"add net1":                "smcctl pnet add NET1 -I eth0",
		"add NET1 eth0":           "smcctl pnet add NET1 -I eth0",
		"add NET-1 -I eth0":       "letters or digits",
		"-a NET1 -I eth0 -P 2":    "a port needs a device",
		"add NET1 -D mlx5_0 -P 0": "neither 1 nor 2",
		"delete NET1 -I eth0":     "only with add",
		"flush NET1":              "use delete",
		"-s -d NET1":              "none of the others",
	} {
		require.Contains(t, runPNET(t, exitUsage, line), want)
	}
}

func TestPNETNamesStayText(t *testing.T) {
	var out strings.Builder
	require.NoError(t, printPNETs(&out, []pnet.Entry{{ID: "A", Interface: "e\x1b[2J"}}))
	require.Contains(t, out.String(), `e\x1b[2J`)
}
