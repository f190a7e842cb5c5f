package promote

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/smcnet/smcnet/internal/negotiate"
	"github.com/smcnet/smcnet/internal/promote/layout"
	"github.com/smcnet/smcnet/internal/unixsock"
	"github.com/smcnet/smcnet/ism"
	"github.com/smcnet/smcnet/linkgroup"
	"github.com/smcnet/smcnet/rmb"
)

const (
	offerLife      = 5 * time.Second
	handshakeLimit = 5 * time.Second
	groupLinger    = time.Minute
	ringSweep      = 3 * time.Second
)

// Config configures a [Pairer].
type Config struct {
	Identity negotiate.Identity
	Budget   *rmb.Budget
	Size     int    // of each ring that we read
	Dir      string // shared with other network namespaces, or empty
}

// A Pairer pairs connections. It opens its device when the first peer turns up,
// and is safe for concurrent use.
type Pairer struct {
	config Config
	groups *linkgroup.ISM

	mu     sync.Mutex
	device ism.Device // guarded by mu
}

// NewPairer returns a Pairer, which holds nothing yet.
func NewPairer(config Config) *Pairer {
	return &Pairer{
		config: config,
		groups: linkgroup.NewISM(linkgroup.ISMConfig{Budget: config.Budget, Linger: groupLinger, Sweep: ringSweep}),
	}
}

// Close frees the device. Every Pair must have returned, and all Rings be closed.
func (p *Pairer) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.device != nil {
		_ = p.groups.RemoveDevice(p.device) // fails only for a device that was never added
		p.groups.Wait()
		p.device.Close()
	}
}

func (p *Pairer) openDevice() (ism.Device, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.device == nil {
		d, err := ism.OpenExporting(p.config.Dir)
		if err != nil {
			return nil, err
		}
		if err := p.groups.AddDevice(d); err != nil {
			d.Close()
			return nil, err
		}
		p.device = d
	}
	return p.device, nil
}

// Pair waits for the other end of a connection to offer it too, calls found, and
// returns the rings. handle is from [OpenHandle]. After [ErrAlone] it makes sense
// to offer again. No error harms the TCP connection.
func (p *Pairer) Pair(ctx context.Context, o *layout.Offer, handle int, found func()) (*Rings, error) {
	place := unixsock.Namespace
	_, err := findFarEnd(o)
	// A loopback address means nothing outside its namespace.
	shared := err != nil && p.config.Dir != "" && !AddrPort(o.Remote).Addr().IsLoopback()
	if shared {
		place, err = unixsock.OpenDir(p.config.Dir)
		defer place.Close()
	}
	if err != nil {
		return nil, err
	}
	if o.Local == o.Remote {
		return nil, errors.New("the socket is connected to itself")
	}

	waiting, cancel := context.WithTimeoutCause(ctx, offerLife, ErrAlone)
	defer cancel()
	c, err := meet(waiting, place, o)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(handshakeLimit)) // fails only once it is closed
	stop := context.AfterFunc(ctx, func() { c.Close() })
	peer, err := c.Peer()
	if err == nil && shared {
		err = proveOpenings(c, o)
	} else if err == nil {
		err = proveHandles(c, peer.Uid, o, handle)
	}
	// The handshake is left to finish: one that breaks costs the link group a ring.
	if !stop() {
		return nil, context.Cause(ctx)
	}
	if gone := (*net.OpError)(nil); errors.As(err, &gone) {
		return nil, fmt.Errorf("%w: %w", ErrAlone, err) // its offer has just expired
	} else if err != nil {
		return nil, err
	}
	found()
	return p.handshake(c, peer.Uid, serves(o))
}

func (p *Pairer) handshake(c *Channel, uid uint32, server bool) (*Rings, error) {
	device, err := p.openDevice()
	if err != nil {
		return nil, err
	}
	h := negotiate.Handshake{
		Identity: p.config.Identity,
		Variants: []negotiate.Variant{negotiate.SMCD{Groups: p.groups, Device: device, UID: uid, Size: p.config.Size}},
	}
	run := h.Propose
	if server {
		run = h.Answer
	}
	ctx, cancel := context.WithTimeout(context.Background(), handshakeLimit)
	defer cancel()
	result, err := run(ctx, c)
	if err != nil {
		return nil, err
	} else if result.Stream == nil {
		return nil, result.Fallback
	}

	r := newRings(result.Stream)
	_ = c.SetDeadline(time.Now().Add(handshakeLimit))
	if err := r.shareBell(c, server, int(uid) == os.Geteuid()); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}
