package rmb

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/rdma"
)

func TestRTokensByLink(t *testing.T) {
	var table RTokens
	r, err := table.Add(1, RToken{10, 0x1000})
	require.NoError(t, err)
	r.Set(2, RToken{20, 0x2000})

	again, err := table.Add(2, RToken{20, 0x2000})
	require.NoError(t, err)
	assert.Same(t, r, again)
	assert.Nil(t, table.Find(2, 10), "a key belongs to one link")
	assert.Nil(t, table.Delete(1, 20))

	assert.Same(t, r, table.Delete(2, 20))
	assert.Zero(t, table.Len())
	_, ok := r.On(1)
	assert.False(t, ok)
}

func TestRTokensFull(t *testing.T) {
	var table RTokens
	for key := range rdma.RKey(MaxRMBs) {
		_, err := table.Add(1, RToken{RKey: key})
		require.NoError(t, err)
	}
	_, err := table.Add(1, RToken{RKey: MaxRMBs})
	assert.ErrorIs(t, err, ErrTableFull)
	_, err = table.Add(1, RToken{RKey: 7})
	assert.NoError(t, err, "a known RMB needs no room")
}

func TestRTokensRetain(t *testing.T) {
	var table RTokens
	r, err := table.Add(1, RToken{RKey: 1})
	require.NoError(t, err)
	r.Set(2, RToken{RKey: 2})
	r.Set(3, RToken{RKey: 3})
	table.Retain([]LinkID{3, 1})
	assert.Same(t, r, table.Find(1, 1))
	assert.Nil(t, table.Find(2, 2))
	assert.Same(t, r, table.Find(3, 3))
}
