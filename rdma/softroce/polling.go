package softroce

import (
	"sync"
	"sync/atomic"
	"time"
)

// A poll keeps notifications off for at most lease, and at least half of it.
const lease = 300 * time.Microsecond

// polling tracks who reads the wire. While callers of Poll do, notifications
// are off: each would wake an idle thread for a packet that is already taken.
type polling struct {
	active atomic.Bool  // written under mu; whether notifications are off
	until  atomic.Int64 // written under mu; the instant at which the wire wakes us

	mu     sync.Mutex
	closed bool // guarded by mu
}

// poll reads the wire once for the owner of cq, unless someone else is at it.
func (d *Device) poll(cq *completionQueue) {
	now := d.now()
	if p := &d.polling; !p.active.Load() || p.expiring(now) {
		d.renewLease()
	}
	if now >= instant(d.timers.due.Load()) {
		d.expire()
	}
	if d.rx.mu.TryLock() {
		d.receive(cq)
		d.rx.mu.Unlock()
	}
}

// leased reports whether a poll or the wire's wake-up is sure to come within a lease.
func (p *polling) leased(now instant) bool { return now < instant(p.until.Load()) }

func (p *polling) expiring(now instant) bool { return instant(p.until.Load())-now < lease/2 }

// renewLease reads the clock after it has set active: a wake-up that is still
// to come will then undo that.
func (d *Device) renewLease() {
	p := &d.polling
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	if !p.active.Swap(true) {
		d.wire.Notify(false)
	}
	if now := d.now(); p.expiring(now) {
		p.until.Store(int64(now + lease))
		d.wire.WakeAfter(lease)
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

// woken takes the wire and the deadlines back from pollers whose lease is over.
// It leaves a current one alone, which would otherwise wait behind our locks.
func (d *Device) woken() {
	if p := &d.polling; p.active.Load() && p.leased(d.now()) {
		return
	}
	d.stopPolling()
	d.drain()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.timers.arm(d.now())
}

func (p *polling) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.active.Store(false)
}
