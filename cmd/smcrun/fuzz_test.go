package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzPorts requires the one form that the shim reads.
func FuzzPorts(f *testing.F) {
	f.Add(`22, "8000 - 8099";65535`)
	f.Fuzz(func(t *testing.T, list string) {
		ports, err := parsePorts(list)
		if err != nil {
			return
		}
		require.Regexp(t, `^([1-9]\d{0,4}-[1-9]\d{0,4}(,|$))*$`, ports)
		again, err := parsePorts(ports)
		require.NoError(t, err)
		require.Equal(t, ports, again)
	})
}
