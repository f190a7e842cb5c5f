package rmb

import (
	"errors"
	"slices"

	"github.com/smcnet/smcnet/rdma"
)

// MaxRMBs is the most RMBs that one side may have in a link group.
const MaxRMBs = 255

// ErrTableFull reports that a peer has more than [MaxRMBs] RMBs.
var ErrTableFull = errors.New("the link group's table of rtokens is full")

// An RToken is what RDMA needs to reach an RMB over one link.
type RToken struct {
	RKey rdma.RKey
	Addr uint64
}

// A LinkID names a link of a group. Unlike a link number it is never reused.
type LinkID uint64

type linkRToken struct {
	link LinkID
	RToken
}

// A PeerRMB is one of the peer's RMBs, with its rtoken on each link.
type PeerRMB struct {
	tokens []linkRToken
}

// On returns the RMB's rtoken on a link. A deleted RMB has none.
func (r *PeerRMB) On(link LinkID) (RToken, bool) {
	for _, t := range r.tokens {
		if t.link == link {
			return t.RToken, true
		}
	}
	return RToken{}, false
}

// Set gives the RMB its rtoken on a link.
func (r *PeerRMB) Set(link LinkID, token RToken) {
	r.tokens = slices.DeleteFunc(r.tokens, func(t linkRToken) bool { return t.link == link })
	r.tokens = append(r.tokens, linkRToken{link: link, RToken: token})
}

// RTokens is a link group's table of the peer's RMBs (RFC 7609, 3.3). The zero
// value is an empty table. It is not safe for concurrent use.
type RTokens struct {
	rmbs []*PeerRMB
}

// Len returns the number of RMBs.
func (t *RTokens) Len() int { return len(t.rmbs) }

// Find returns the RMB that has an rkey on a link, or nil.
func (t *RTokens) Find(link LinkID, key rdma.RKey) *PeerRMB {
	for _, r := range t.rmbs {
		if token, ok := r.On(link); ok && token.RKey == key {
			return r
		}
	}
	return nil
}

// Add returns the RMB that has an rtoken on a link, and enters it if it is new.
func (t *RTokens) Add(link LinkID, token RToken) (*PeerRMB, error) {
	for _, r := range t.rmbs {
		if known, ok := r.On(link); ok && known == token {
			return r, nil
		}
	}
	if len(t.rmbs) == MaxRMBs {
		return nil, ErrTableFull
	}
	r := new(PeerRMB)
	r.Set(link, token)
	t.rmbs = append(t.rmbs, r)
	return r, nil
}

// Delete forgets, on every link, the RMB that has an rkey on the given one. It
// returns that RMB, or nil.
func (t *RTokens) Delete(link LinkID, key rdma.RKey) *PeerRMB {
	r := t.Find(link, key)
	if r != nil {
		r.tokens = nil
		t.rmbs = slices.DeleteFunc(t.rmbs, func(other *PeerRMB) bool { return other == r })
	}
	return r
}

// Retain forgets the rtokens on all links but the given ones.
func (t *RTokens) Retain(links []LinkID) {
	for _, r := range t.rmbs {
		r.tokens = slices.DeleteFunc(r.tokens, func(t linkRToken) bool { return !slices.Contains(links, t.link) })
	}
}
