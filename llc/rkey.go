package llc

import "github.com/smcnet/smcnet/rdma"

// A LinkRToken is an RMB's rtoken on a link other than the message's.
type LinkRToken struct {
	Link LinkNumber
	RKey rdma.RKey
	Addr uint64
}

const (
	linkRTokenLen = 13

	flagNegative = 0x20
	flagRetry    = 0x10
)

func putLinkRTokens(w []byte, tokens []LinkRToken) {
	for i, t := range tokens {
		w[i*linkRTokenLen] = byte(t.Link)
		be.PutUint32(w[i*linkRTokenLen+1:], uint32(t.RKey))
		be.PutUint64(w[i*linkRTokenLen+5:], t.Addr)
	}
}

func parseLinkRTokens(b []byte, n uint8) (tokens []LinkRToken) {
	for ; n > 0; n, b = n-1, b[linkRTokenLen:] {
		tokens = append(tokens, LinkRToken{LinkNumber(b[0]), rdma.RKey(be.Uint32(b[1:])), be.Uint64(b[5:])})
	}
	return tokens
}

// ConfirmRKey announces a new RMB (RFC 7609, A.3.5). The response is an echo.
type ConfirmRKey struct {
	Header
	Negative   bool
	Retry      bool      // with Negative: try again when the links have settled
	OtherLinks uint8     // in the group; those past the second follow in a ConfirmRKeyCont
	RKey       rdma.RKey // on the link that carries the message
	Addr       uint64
	Others     []LinkRToken // min(OtherLinks, 2) of them
}

// Type implements [Message].
func (ConfirmRKey) Type() Type { return TypeConfirmRKey }

// Append implements [Message].
func (m ConfirmRKey) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	w[3] |= flag(m.Negative, flagNegative) | flag(m.Retry, flagRetry)
	w[4] = m.OtherLinks
	be.PutUint32(w[5:], uint32(m.RKey))
	be.PutUint64(w[9:], m.Addr)
	putLinkRTokens(w[17:], atMost(m.Others, 2))
	return b
}

func parseConfirmRKey(h Header, b []byte) ConfirmRKey {
	return ConfirmRKey{
		Header:     h,
		Negative:   b[3]&flagNegative != 0,
		Retry:      b[3]&flagRetry != 0,
		OtherLinks: b[4],
		RKey:       rdma.RKey(be.Uint32(b[5:])),
		Addr:       be.Uint64(b[9:]),
		Others:     parseLinkRTokens(b[17:], min(b[4], 2)),
	}
}

// ConfirmRKeyCont continues a [ConfirmRKey] in a version 1 group of more than
// three links (RFC 7609, A.3.6). Linux neither sends nor answers it.
type ConfirmRKeyCont struct {
	Header
	Negative  bool
	Remaining uint8        // counting those in Others
	Others    []LinkRToken // min(Remaining, 3) of them
}

// Type implements [Message].
func (ConfirmRKeyCont) Type() Type { return TypeConfirmRKeyCont }

// Append implements [Message].
func (m ConfirmRKeyCont) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	w[3] |= flag(m.Negative, flagNegative)
	w[4] = m.Remaining
	putLinkRTokens(w[5:], atMost(m.Others, 3))
	return b
}

func parseConfirmRKeyCont(h Header, b []byte) ConfirmRKeyCont {
	return ConfirmRKeyCont{h, b[3]&flagNegative != 0, b[4], parseLinkRTokens(b[5:], min(b[4], 3))}
}

// DeleteRKey withdraws RMBs from every link (RFC 7609, A.3.7).
type DeleteRKey struct {
	Header
	Negative bool
	// Errors tells which keys were unknown: in version 1 a bit for each, from the
	// top, and in version 2 their number.
	Errors uint8
	// RKeys are as on the link that carries the message, and at most 8 in
	// version 1. A version 2 response keeps their count but never grows past
	// MinLen, and Linux sends zeros in it.
	RKeys []rdma.RKey
}

const (
	maxDeleteV1     = 8
	maxDeleteEchoed = (MinLen - 8) / 4
)

// Type implements [Message].
func (DeleteRKey) Type() Type { return TypeDeleteRKey }

// Append implements [Message].
func (m DeleteRKey) Append(b []byte, v Version) []byte {
	keys := atMost(m.RKeys, MaxRKeys)
	if v == V1 {
		keys = atMost(keys, maxDeleteV1)
	}
	count := byte(len(keys))
	if v == V2 && m.Response {
		keys = atMost(keys, maxDeleteEchoed)
	}
	b, w := m.begin(b, m.Type(), v, 8+4*len(keys))
	w[3] |= flag(m.Negative, flagNegative)
	w[4], w[5] = count, m.Errors
	for i, key := range keys {
		be.PutUint32(w[8+4*i:], uint32(key))
	}
	return b
}

func parseDeleteRKey(h Header, b []byte, v Version) (DeleteRKey, bool) {
	m := DeleteRKey{Header: h, Negative: b[3]&flagNegative != 0, Errors: b[5], RKeys: make([]rdma.RKey, b[4])}
	n := len(m.RKeys)
	switch {
	case v == V2 && h.Response:
		n = min(n, maxDeleteEchoed)
	case v == V1 && n > maxDeleteV1, len(b) < 8+4*n:
		return m, false
	}
	for i := range n {
		m.RKeys[i] = rdma.RKey(be.Uint32(b[8+4*i:]))
	}
	return m, true
}
