package ism

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLimitOnPathsThatNobodyTakes(t *testing.T) {
	a, b := pair(t)
	greedy := open(t, "")
	for range maxUnowned {
		p, err := greedy.QueryRemoteGID(t.Context(), remoteOf(b.Device), 0)
		require.NoError(t, err)
		t.Cleanup(p.Close)
	}
	_, err := greedy.QueryRemoteGID(t.Context(), remoteOf(b.Device), 0)
	require.ErrorIs(t, err, ErrUnreachable)
	require.NoError(t, a.SignalEvent(CodeTestLink, 7))
	require.EqualValues(t, 7, next(t, b.events).Info)
}
