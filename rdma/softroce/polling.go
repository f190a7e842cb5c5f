package softroce

import (
	"sync"
	"sync/atomic"
	"time"
)

// backstopPeriod is how often the device checks that its pollers are still
// there. Go's timers are no finer than this in an idle process.
const backstopPeriod = time.Millisecond

// polling tracks who reads the wire. While callers of Poll do, notifications
// are off: each would wake an idle thread for a packet that is already taken.
type polling struct {
	active atomic.Bool // written under mu; whether notifications are off
	seen   atomic.Bool // whether anyone has polled since the last check

	mu       sync.Mutex
	backstop *time.Timer
	checking bool // guarded by mu; whether backstop is running
	closed   bool // guarded by mu
}

// poll reads the wire once for the owner of cq, unless someone else is at it.
func (d *Device) poll(cq *completionQueue) {
	p := &d.polling
	if !p.seen.Load() {
		p.seen.Store(true)
	}
	if !p.active.Load() {
		d.startPolling()
	}
	if d.rx.mu.TryLock() {
		d.receive(cq)
		d.rx.mu.Unlock()
	}
}

func (d *Device) startPolling() {
	p := &d.polling
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.active.Swap(true) {
		return
	}
	d.wire.Notify(false)
	if !p.checking {
		p.checking = true
		p.backstop.Reset(backstopPeriod)
	}
}

func (d *Device) stopPolling() {
	p := &d.polling
	if !p.active.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.active.Swap(false) {
		d.wire.Notify(true)
	}
}

// checkPolling takes the wire back from pollers that left without a word.
func (d *Device) checkPolling() {
	p := &d.polling
	p.mu.Lock()
	defer p.mu.Unlock()
	p.checking = p.active.Load() && p.seen.Swap(false)
	if p.checking {
		p.backstop.Reset(backstopPeriod)
	} else if p.active.Swap(false) {
		d.wire.Notify(true)
	}
}

func (p *polling) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.active.Store(false)
	p.backstop.Stop()
}
