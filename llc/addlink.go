package llc

import "github.com/smcnet/smcnet/rdma"

// MaxRKeys is the most RMBs that one side may have in a link group, and so the
// longest list of keys.
const MaxRKeys = 255

// An RKeyPair gives an RMB's rtoken for a link that is being added.
type RKeyPair struct {
	Known rdma.RKey // names the RMB, as on the link that carries the message
	RKey  rdma.RKey
	Addr  uint64
}

const pairLen = 16

func putPairs(w []byte, pairs []RKeyPair) {
	for i, p := range pairs {
		be.PutUint32(w[i*pairLen:], uint32(p.Known))
		be.PutUint32(w[i*pairLen+4:], uint32(p.RKey))
		be.PutUint64(w[i*pairLen+8:], p.Addr)
	}
}

func parsePairs(b []byte) (pairs []RKeyPair) {
	for ; len(b) >= pairLen; b = b[pairLen:] {
		pairs = append(pairs, RKeyPair{rdma.RKey(be.Uint32(b)), rdma.RKey(be.Uint32(b[4:])), be.Uint64(b[8:])})
	}
	return pairs
}

// AddLink describes the sender's end of a new link (RFC 7609, A.3.2). The server
// sends the request. A version 1 client may send one too, with only MAC and GID,
// to invite the server's.
//
// Every field from GID on is two bytes later than in the RFC's figure.
type AddLink struct {
	Header
	Rejected  bool
	Rejection Rejection // version 2 has no room for it
	MAC       rdma.MAC
	GID       rdma.GID
	QPN       rdma.QPN
	Link      LinkNumber
	MTU       rdma.MTU // in a request the server's, in a response the smaller
	PSN       rdma.PSN

	// The rest is for version 2, and not for a rejection.

	Direct    bool // no gateway lies between the ends
	TargetGID rdma.GID
	RKeys     []RKeyPair
	// EitherOrder puts the count of RKeys in both bytes of its field. Linux reads
	// that in its own byte order and keeps eight bits, so this suits any machine.
	// Otherwise the count is little-endian.
	EitherOrder bool
}

// A Rejection says why a client wants no new link.
type Rejection uint8

// The rejections.
const (
	NoAlternatePath Rejection = 1
	InvalidMTU      Rejection = 2
)

const (
	flagRejected = 0x40
	flagDirect   = 0x80
	addLinkV2Len = 72
)

// Type implements [Message].
func (AddLink) Type() Type { return TypeAddLink }

// Append implements [Message].
func (m AddLink) Append(b []byte, v Version) []byte {
	n, pairs := MinLen, atMost(m.RKeys, MaxRKeys)
	if v == V2 && !m.Rejected {
		n = addLinkV2Len + pairLen*len(pairs)
	}
	b, w := m.begin(b, m.Type(), v, n)
	if v == V1 {
		w[2] = byte(m.Rejection) & 0x0F
	}
	w[3] |= flag(m.Rejected, flagRejected)
	copy(w[4:], m.MAC[:])
	copy(w[12:], m.GID[:])
	put24(w[28:], m.QPN)
	w[31], w[32] = byte(m.Link), byte(m.MTU)&0x0F
	put24(w[33:], m.PSN)
	if n > MinLen {
		w[44] = flag(m.Direct, flagDirect)
		copy(w[46:], m.TargetGID[:])
		w[70], w[71] = byte(len(pairs)), flag(m.EitherOrder, byte(len(pairs)))
		putPairs(w[addLinkV2Len:], pairs)
	}
	return b
}

func parseAddLink(h Header, b []byte, v Version) (AddLink, bool) {
	m := AddLink{
		Header:   h,
		Rejected: b[3]&flagRejected != 0,
		MAC:      rdma.MAC(b[4:]),
		GID:      rdma.GID(b[12:]),
		QPN:      rdma.QPN(get24(b[28:])),
		Link:     LinkNumber(b[31]),
		MTU:      rdma.MTU(b[32] & 0x0F),
		PSN:      rdma.PSN(get24(b[33:])),
	}
	switch {
	case v == V1:
		m.Rejection = Rejection(b[2] & 0x0F)
	case m.Rejected:
	case len(b) < addLinkV2Len:
		return m, false
	default:
		// One byte of the count is zero or repeats the other, whatever the order.
		n := int(max(b[70], b[71]))
		if len(b) < addLinkV2Len+n*pairLen {
			return m, false
		}
		m.Direct, m.TargetGID = b[44]&flagDirect != 0, rdma.GID(b[46:])
		m.RKeys, m.EitherOrder = parsePairs(b[addLinkV2Len:][:n*pairLen]), n > 0 && b[70] == b[71]
	}
	return m, true
}

// PairsPerCont is the most pairs in one [AddLinkCont].
const PairsPerCont = 2

// AddLinkCont carries the rtokens for a new link in version 1 (RFC 7609, A.3.3).
// Server and client take turns until neither has any left.
type AddLinkCont struct {
	Header
	Link      LinkNumber
	Remaining uint8      // counting those in RKeys
	RKeys     []RKeyPair // min(Remaining, PairsPerCont) of them
}

// Type implements [Message].
func (AddLinkCont) Type() Type { return TypeAddLinkCont }

// Append implements [Message].
func (m AddLinkCont) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	w[4], w[5] = byte(m.Link), m.Remaining
	putPairs(w[8:], atMost(m.RKeys, PairsPerCont))
	return b
}

func parseAddLinkCont(h Header, b []byte) AddLinkCont {
	return AddLinkCont{h, LinkNumber(b[4]), b[5], parsePairs(b[8:][:pairLen*min(b[5], PairsPerCont)])}
}

// RequestAddLink is how a version 2 client invites an [AddLink]. A server that
// will not add a link must respond, since a Linux client waits without limit.
type RequestAddLink struct {
	Header
	GIDs []rdma.GID // the client's, first the one in use; none in a response
}

const (
	gidsOffset = 28
	gidLen     = len(rdma.GID{})
)

// Type implements [Message].
func (RequestAddLink) Type() Type { return TypeRequestAddLink }

// Append implements [Message].
func (m RequestAddLink) Append(b []byte, v Version) []byte {
	gids := atMost(m.GIDs, 255)
	b, w := m.begin(b, m.Type(), v, gidsOffset+gidLen*len(gids))
	w[24] = byte(len(gids))
	for i, gid := range gids {
		copy(w[gidsOffset+gidLen*i:], gid[:])
	}
	return b
}

func parseRequestAddLink(h Header, b []byte) (RequestAddLink, bool) {
	m, n := RequestAddLink{Header: h}, int(b[24])
	if len(b) < gidsOffset+gidLen*n {
		return m, false
	}
	for i := range n {
		m.GIDs = append(m.GIDs, rdma.GID(b[gidsOffset+gidLen*i:]))
	}
	return m, true
}
