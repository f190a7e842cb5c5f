package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzFilter(f *testing.F) {
	f.Add("link-show 0x100 ibdev rxe0 netdev eth0", true)
	f.Fuzz(func(t *testing.T, line string, groups bool) {
		if got, err := parseFilter(splitWords(line), groups); err == nil {
			require.True(t, groups || !got.links && got.group == 0)
			require.True(t, strings.Contains(line, got.ibdev) && strings.Contains(line, got.netdev))
		}
	})
}
