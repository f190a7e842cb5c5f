package negotiate

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/smcnet/smcnet/clc"
	"github.com/smcnet/smcnet/linkgroup"
)

var errLate = errors.New("the Confirm went out too late")

// Propose runs the client's side. An error means that the connection is broken.
// It leaves half of ctx's time, in which to connect again as TCP.
func (h *Handshake) Propose(ctx context.Context, conn net.Conn) (Result, error) {
	start, limit := time.Now(), clientLimit
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, deadline.Sub(start)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	x := begin(ctx, conn)
	defer x.end()

	proposal := h.proposal()
	lacking := decline(clc.DiagNoSMCDev, h.Lacking)
	empty := proposal.V1|proposal.V2 == 0
	if empty && h.Foreign { // our own servers need the marker, even in an empty Proposal
		return x.decline(&h.Identity, 1, lacking)
	}
	if err := x.send(proposal); err != nil {
		return Result{}, err
	}
	m, err := clc.Read(x)
	accept, ok := m.(*clc.Accept)
	if !ok {
		result, err := instead("Accept", m, err)
		if empty {
			result.Fallback = lacking
		}
		return result, err
	}

	confirm, r, err := h.join(ctx, proposal, accept)
	if err != nil {
		return x.decline(&h.Identity, accept.Version, decline(clc.DiagIntErr, err))
	}
	if err := x.send(confirm); err != nil {
		r.Cancel()
		return Result{}, err
	}
	stream := r.Stream()
	if time.Since(start) > (clientLimit+serverLimit)/2 {
		// We were stopped, and cannot tell whether the server still read it.
		discard(stream)
		return Result{}, errLate
	}
	return Result{Stream: stream, Type: accept.Type, FirstContact: accept.FirstContact}, nil
}

func discard(s *linkgroup.Stream) {
	s.SetAbortOnClose(true)
	_ = s.Close() // nothing was written
}

func (h *Handshake) proposal() *clc.Proposal {
	p := &clc.Proposal{Version: 2, PeerID: h.PeerID, Vendor: h.Marker, Release: release, Features: clc.EmulatedISM, UEIDs: h.UEIDs}
	for _, v := range h.Variants {
		v.propose(&h.Identity, p)
	}
	return p
}

func (h *Handshake) join(ctx context.Context, p *clc.Proposal, a *clc.Accept) (*clc.Confirm, reservation, error) {
	switch offered := [...]clc.Types{1: p.V1, 2: p.V2, 15: 0}[a.Version]; {
	case offered&a.Type == 0:
		return nil, nil, decline(clc.DiagModeUnsupp, nil)
	case a.Contact.Release > release:
		return nil, nil, decline(clc.DiagReleaseErr, nil)
	}
	confirm := &clc.Confirm{
		Version: a.Version, Type: a.Type, FirstContact: a.FirstContact, EID: a.EID,
		Contact: h.contact(a.Contact.Release, a.Contact.Features),
	}
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(ctx, min(prepareLimit, time.Until(deadline)/2))
	defer cancel()
	variant := h.Variants[slices.IndexFunc(h.Variants, func(v Variant) bool { return v.kind() == a.Type })]
	r, err := variant.join(ctx, a, confirm)
	return confirm, r, err
}
