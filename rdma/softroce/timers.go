package softroce

import (
	"math"
	"slices"
	"time"
)

// An instant is the time since the device was opened.
type instant = time.Duration

const never instant = math.MaxInt64

func (d *Device) now() instant { return time.Since(d.epoch) }

// timers serves the deadlines of all queue pairs with one timer. Deadlines move
// with nearly every packet and mostly away from us, so the timer is only ever
// brought forward, and finds out what is due when it fires.
type timers struct {
	timer   *time.Timer
	running bool
	due     instant      // if running
	watched []*queuePair // all that have a deadline, and some that had one
}

func stoppedTimer(f func()) *time.Timer {
	t := time.AfterFunc(never, f)
	t.Stop()
	return t
}

// watch makes sure that q is run at its deadline.
func (t *timers) watch(q *queuePair, now instant) {
	due := q.deadline()
	if due == never {
		return
	}
	if !q.watched {
		q.watched = true
		t.watched = append(t.watched, q)
	}
	if !t.running || due < t.due {
		t.running, t.due = true, due
		t.timer.Reset(due - now)
	}
}

// expire runs the queue pairs whose deadline has passed.
func (d *Device) expire() {
	// If this process is the one that was late, the answers are in the socket.
	cutoff := d.now()
	d.catchUp()

	d.mu.Lock()
	defer d.unlock()
	t, now := &d.timers, d.now()
	t.running = false
	for _, q := range t.watched {
		if q.deadline() <= cutoff {
			q.expire(cutoff, now)
		}
		t.watch(q, now)
	}
	t.watched = slices.DeleteFunc(t.watched, func(q *queuePair) bool {
		q.watched = q.deadline() != never
		return !q.watched
	})
}
