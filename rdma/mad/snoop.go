package mad

import (
	"bytes"
	"time"

	"github.com/smcnet/smcnet/rdma"
)

// An Event is a datagram that a port sent or received, whether or not it was
// valid. One that the port sends to itself appears twice.
type Event struct {
	Time        time.Time
	Sent        bool
	Local, Peer rdma.Address
	Data        []byte // for [Packet.Parse]
	Missed      int    // events dropped before this one because the reader was behind
}

// A Snooper gets a copy of a port's traffic, and never holds it up.
type Snooper struct {
	port   *Port      // immutable
	events chan Event // sent to and closed under port.mu
	missed int        // guarded by port.mu
}

// Snoop starts a snooper whose queue is as long as the port's receive queue.
func (p *Port) Snoop() *Snooper {
	s := &Snooper{port: p, events: make(chan Event, p.cfg.RecvQueue)}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		close(s.events)
	} else {
		p.snoopers[s] = struct{}{}
	}
	return s
}

// Events returns the queue, which is closed with the snooper or the port.
func (s *Snooper) Events() <-chan Event { return s.events }

// Close stops the copies. Those in the queue can still be read.
func (s *Snooper) Close() error {
	s.port.mu.Lock()
	defer s.port.mu.Unlock()
	s.close()
	return nil
}

func (s *Snooper) close() {
	if _, ok := s.port.snoopers[s]; ok {
		delete(s.port.snoopers, s)
		close(s.events)
	}
}

func (p *Port) snoop(sent bool, g rdma.Datagram) {
	for s := range p.snoopers {
		if len(s.events) == cap(s.events) {
			s.missed++
			continue
		}
		s.events <- Event{Time: time.Now(), Sent: sent, Local: p.addr, Peer: g.Peer, Data: bytes.Clone(g.Data), Missed: s.missed}
		s.missed = 0
	}
}
