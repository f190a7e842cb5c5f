package broker

import (
	"net/netip"
	"slices"

	"github.com/smcnet/smcnet/internal/promote"
	"github.com/smcnet/smcnet/internal/promote/layout"
)

const maxEnded = 1024

// A State says how a connection's bytes travel.
type State string

// The states.
const (
	Offered State = "OFFERED" // by TCP, while it waits for the other end
	Paired  State = "SMC-D"   // by the ring, in at least one direction
	Relayed State = "RELAYED" // by TCP, through the broker
	Plain   State = "TCP"
)

// A Connection describes one that has been offered.
type Connection struct {
	Local, Remote netip.AddrPort
	UID           uint32
	Inode         uint64
	State         State
	// Reason says in words why a direction is on TCP, and is empty if none is.
	Reason string
	// Sent and Received count the bytes that the rings have carried.
	Sent, Received uint64
}

// Connections lists the open leases, and then the latest connections that could
// not be paired. The broker does not learn when one of those is closed.
func (b *Broker) Connections() []Connection {
	b.mu.Lock()
	defer b.mu.Unlock()
	var list []Connection
	for l := range b.leases {
		list = append(list, l.describe())
	}
	return append(list, b.ended...)
}

// describe needs broker.mu.
func (l *lease) describe() Connection {
	c := Connection{
		Local: promote.AddrPort(l.offer.Local), Remote: promote.AddrPort(l.offer.Remote),
		UID: l.owner.Uid, Inode: l.owner.Ino,
	}
	switch {
	case l.relayed:
		c.State, c.Reason = Relayed, "it was given back with bytes unread"
	case l.rings == nil:
		c.State, c.Reason = Offered, promote.ErrAlone.Error()
	default:
		rx, tx := l.rings.Rx.Producer.Load(), l.rings.Tx.Producer.Load()
		c.State, c.Received, c.Sent = Paired, rx&layout.CountMask, tx&layout.CountMask
		if rx&tx&layout.Frozen != 0 {
			c.State = Plain
		}
		if tx&layout.Frozen != 0 {
			c.Reason = layout.Reason(l.rings.Tx.Reason.Load()).String()
		} else if rx&layout.Frozen != 0 {
			c.Reason = layout.Reason(l.rings.Rx.Reason.Load()).String()
		}
	}
	return c
}

func (b *Broker) add(l *lease) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.leases[l] = struct{}{}
	b.ended = slices.DeleteFunc(b.ended, func(c Connection) bool { return c.Inode == l.owner.Ino })
}

// update changes a lease. It logs the rings when they come and when they go.
func (b *Broker) update(l *lease, change func()) {
	b.mu.Lock()
	c := l.describe()
	if change(); l.rings != nil {
		c = l.describe()
	} else if l.relayed {
		c.State = Relayed
	} else {
		c.State = "RELEASED"
	}
	b.mu.Unlock()
	b.log(c)
}

// remove forgets a lease. If err is not nil, it is why the connection stays on TCP.
func (b *Broker) remove(l *lease, err error) {
	b.mu.Lock()
	delete(b.leases, l)
	c := l.describe()
	if err != nil {
		c.State, c.Reason = Plain, err.Error()
		b.ended = append(b.ended[max(0, len(b.ended)-maxEnded+1):], c)
	}
	b.mu.Unlock()
	if err != nil {
		b.log(c)
	}
}

func (b *Broker) log(c Connection) {
	b.logger.Debug("smcrun", "local", c.Local, "remote", c.Remote, "state", c.State,
		"sent", c.Sent, "received", c.Received, "reason", c.Reason)
}
