package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// Polling starts after warmUp waits that each began within busyGap of the
	// one before. The gap allows for both ends having slept in between.
	busyGap = 250 * time.Microsecond
	warmUp  = 4

	maxBackoff = 256

	// Go looks at the network only when a processor has nothing to run, or
	// every 10 ms. If pollers hold every processor, each parks this often.
	fairGap = 300 * time.Microsecond
)

var (
	epoch   = time.Now()
	leaders atomic.Int32 // goroutines of this process that are polling
)

func now() time.Duration { return time.Since(epoch) }

// A policy decides from recent waits whether the next one polls.
type policy struct {
	lastWait time.Duration
	lastFair time.Duration
	heat     int // busy waits in a row
	backoff  int // doubles with each miss and halves with each hit
	skip     int // waits that must park before the next try
}

// begin records a wait that starts at t, and reports whether it should poll.
func (p *policy) begin(t time.Duration) bool {
	if t-p.lastWait > busyGap {
		p.heat = 0
	}
	p.lastWait = t
	switch {
	case p.heat < warmUp:
		p.heat++
		return false
	case p.skip > 0:
		p.skip--
		return false
	}
	return p.fairAmong(t, 1)
}

// fair reports whether a leader may go on polling at t.
func (p *policy) fair(t time.Duration) bool {
	p.lastWait = t
	return p.fairAmong(t, 0)
}

func (p *policy) fairAmong(t time.Duration, joining int) bool {
	if t-p.lastFair < fairGap {
		return true
	}
	p.lastFair = t
	return int(leaders.Load())+joining < runtime.GOMAXPROCS(0)
}

func (p *policy) hit() { p.backoff /= 2 }

func (p *policy) miss() {
	p.skip = p.backoff
	p.backoff = min(2*p.backoff+1, maxBackoff)
}
