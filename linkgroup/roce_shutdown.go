package linkgroup

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/smcnet/smcnet/cdc"
	"github.com/smcnet/smcnet/llc"
)

const (
	// farewellTimeout bounds the wait for the acknowledgement of a last message.
	farewellTimeout = time.Second
	// courtesy bounds each wait that only spares a kernel its own timeouts.
	courtesy = 250 * time.Millisecond
)

// shutdown ends the group once its connections have finished, or ctx has.
func (g *roceGroup) shutdown(ctx context.Context) (err error) {
	var left int
	if !g.waitUntil(ctx, func() bool { left = g.unfinished(); return left == 0 }) {
		err = fmt.Errorf("%d SMC-R connections to %v were reset before they had finished: %w", left, g.peer.GID.Addr(), context.Cause(ctx))
	} else if g.peer.Foreign {
		// Linux withdraws each closed connection's RMB, and would put off our
		// DELETE LINK until that flow has timed out.
		ctx, cancel := context.WithTimeout(ctx, courtesy)
		defer cancel()
		g.waitUntil(ctx, func() bool { return g.rtokens.Len() == 0 || g.ctx.Err() != nil })
	}
	g.terminate(llc.ReasonProgram, errShutdown)
	<-g.gone
	return err
}

// unfinished counts the users that would suffer if the group ended now. The
// caller holds mu.
func (g *roceGroup) unfinished() int {
	if g.ctx.Err() != nil {
		return 0
	}
	n := g.users
	for _, c := range g.conns.All() {
		// Our own kind keeps what has arrived, and a reset promises nothing.
		safe := c.finalAcknowledged() || c.peerClosed() || c.tx.closing&cdc.AbnormalClose != 0
		if c.link != nil && (c.broken != nil || safe && !g.peer.Foreign) {
			n--
		}
	}
	return n
}

// waitUntil tries a condition under mu until it holds or ctx ends. Groups end
// too rarely to be worth a signal from every place that could make it hold.
func (g *roceGroup) waitUntil(ctx context.Context, condition func() bool) bool {
	for pause := 100 * time.Microsecond; !g.holds(condition); pause = min(2*pause, 20*time.Millisecond) {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
		}
	}
	return true
}

// sayFarewell tells the peer that the group has ended, if it is to be told.
func (g *roceGroup) sayFarewell() {
	g.mu.Lock()
	l := g.carrier()
	if l == nil && len(g.links) > 0 && g.links[0].peer.QPN != 0 {
		l = g.links[0]
	}
	if l == nil || g.farewell == 0 {
		g.mu.Unlock()
		return
	}
	l.send(llc.DeleteLink{All: true, Orderly: g.farewell == llc.ReasonProgram, Reason: g.farewell})
	patience := farewellTimeout
	if !l.sound() {
		patience = minPeriod
	}
	g.unlock()

	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if g.waitUntil(ctx, func() bool { return l.state == linkInactive || l.out.empty() }) && g.peer.Foreign {
		// Linux replies in kind, and keeps its group until that is acknowledged.
		ctx, cancel := context.WithTimeout(ctx, courtesy)
		defer cancel()
		g.waitUntil(ctx, func() bool { return l.state == linkInactive || g.peerEnded })
	}
}

// loseDevice ends the links on a device that is being removed.
func (g *roceGroup) loseDevice(d *roceDevice) {
	g.mu.Lock()
	defer g.unlock()
	if g.preferred == d {
		g.preferred = nil
	}
	if !slices.ContainsFunc(g.links, func(l *link) bool { return l.device != d && l.state == linkActive }) {
		if slices.ContainsFunc(g.links, func(l *link) bool { return l.device == d }) {
			g.end(llc.ReasonOperator, errDeviceRemoved)
		}
		return
	}
	for _, l := range slices.Clone(g.links) {
		if l.device == d {
			g.dropLink(l, llc.ReasonOperator, errDeviceRemoved)
		}
	}
}
