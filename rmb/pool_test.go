package rmb

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A fakeRegion remembers which elements are taken and which hold pages.
type fakeRegion struct {
	t            *testing.T
	taken, dirty []bool
	freed        bool
}

func (r *fakeRegion) Trim(index int) {
	assert.False(r.t, r.taken[index], "trimmed while in use")
	r.dirty[index] = false
}

func (r *fakeRegion) Free() {
	assert.False(r.t, r.freed, "freed twice")
	r.freed = true
}

func newFakePool(t *testing.T, budget *Budget) (*Pool[*fakeRegion], *[]*fakeRegion) {
	var regions []*fakeRegion
	return NewPool(budget, func(_ context.Context, _, count int) (*fakeRegion, error) {
		assert.LessOrEqual(t, count, MaxElements)
		r := &fakeRegion{t: t, taken: make([]bool, count), dirty: make([]bool, count)}
		regions = append(regions, r)
		return r, nil
	}), &regions
}

func TestPoolAgainstModel(t *testing.T) {
	const limit = 8 << 20
	random := rand.New(rand.NewPCG(2, 7609))
	budget := NewBudget(limit)
	pool, regions := newFakePool(t, budget)
	var held []*Element[*fakeRegion]
	used, refusals := 0, 0
	put := func(i int) {
		e := held[i]
		require.False(t, e.Region.freed, "freed while in use")
		held[i], held = held[len(held)-1], held[:len(held)-1]
		e.Region.taken[e.Index] = false
		used -= e.Size
		pool.Put(e)
	}
	for step := range 20000 {
		filling := step/2000%2 == 0
		switch r := random.IntN(100); {
		case r < 2:
			pool.Sweep()
		case (r < 70) == filling:
			want := MinSize << random.IntN(4)
			e, err := pool.Get(t.Context(), want)
			for want > limit-used {
				want /= 2
			}
			if want < MinSize {
				require.ErrorIs(t, err, ErrMemoryLimit)
				refusals++
				continue
			}
			require.NoError(t, err)
			require.Equal(t, want, e.Size)
			require.False(t, e.Region.freed || e.Region.taken[e.Index], "handed out twice")
			e.Region.taken[e.Index], e.Region.dirty[e.Index] = true, true
			held, used = append(held, e), used+e.Size
		case len(held) > 0:
			put(random.IntN(len(held)))
		}
		require.EqualValues(t, used, budget.Used())
	}
	require.Positive(t, refusals)

	for len(held) > 0 {
		put(0)
	}
	pool.Sweep()
	pool.Sweep()
	for i, r := range *regions {
		require.Equal(t, i > 0, r.freed, "only the first region stays")
		require.NotContains(t, r.dirty, true)
	}
}

func TestPoolReusesAndCloses(t *testing.T) {
	budget := NewBudget(1 << 30)
	pool, regions := newFakePool(t, budget)
	var burst sync.WaitGroup
	for range firstElements {
		burst.Go(func() {
			_, err := pool.Get(t.Context(), 100_000)
			assert.NoError(t, err)
		})
	}
	burst.Wait()
	require.Len(t, *regions, 1)

	e, err := pool.Get(t.Context(), 100_000)
	require.NoError(t, err)
	pool.Put(e)
	again, err := pool.Get(t.Context(), 128<<10)
	require.NoError(t, err)
	require.Same(t, e, again)

	pool.Close()
	require.Zero(t, budget.Used())
	require.True(t, (*regions)[0].freed && (*regions)[1].freed)
}

func TestFailedAllocationCostsNoBudget(t *testing.T) {
	budget, failure := NewBudget(MinSize), errors.New("no memory")
	pool := NewPool(budget, func(context.Context, int, int) (*fakeRegion, error) { return nil, failure })
	_, err := pool.Get(t.Context(), MinSize)
	require.ErrorIs(t, err, failure)
	require.Zero(t, budget.Used())
}

func TestSizeClass(t *testing.T) {
	for n, want := range map[int]int{-1: MinSize, 0: MinSize, MinSize: MinSize, MinSize + 1: 2 * MinSize, 256 << 10: 256 << 10, MaxSize + 1: MaxSize} {
		require.Equal(t, want, SizeClass(n), n)
	}
}

func TestRingCopyOut(t *testing.T) {
	ring := Ring("abcdefg")
	for offset := range ring {
		for n := range len(ring) + 1 {
			p := make([]byte, n)
			ring.CopyOut(p, uint32(offset))
			require.Equal(t, "abcdefgabcdefg"[offset:offset+n], string(p))
		}
	}
}
