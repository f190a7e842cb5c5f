package llc

import (
	"fmt"

	"github.com/smcnet/smcnet/rdma"
)

// ConfirmLink is the first message on a new link (RFC 7609, A.3.1). The server
// sends the request.
type ConfirmLink struct {
	Header
	// NoEyeCatcher says that rings start at offset 0 of their elements. The RFC
	// has no such flag, and Linux declines a peer that leaves it clear.
	NoEyeCatcher bool
	MAC          rdma.MAC
	GID          rdma.GID
	QPN          rdma.QPN
	Link         LinkNumber
	UserID       uint32 // opaque, for display
	MaxLinks     uint8
	MaxConns     uint8 // 0 before version 2.1
}

const flagsNoEyeCatcher = 0x03

// Type implements [Message].
func (ConfirmLink) Type() Type { return TypeConfirmLink }

// Append implements [Message].
func (m ConfirmLink) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	w[3] |= flag(m.NoEyeCatcher, flagsNoEyeCatcher)
	copy(w[4:], m.MAC[:])
	copy(w[10:], m.GID[:])
	put24(w[26:], m.QPN)
	w[29] = byte(m.Link)
	be.PutUint32(w[30:], m.UserID)
	w[34], w[35] = m.MaxLinks, m.MaxConns
	return b
}

func parseConfirmLink(h Header, b []byte) ConfirmLink {
	return ConfirmLink{
		Header:       h,
		NoEyeCatcher: b[3]&flagsNoEyeCatcher != 0,
		MAC:          rdma.MAC(b[4:]),
		GID:          rdma.GID(b[10:]),
		QPN:          rdma.QPN(get24(b[26:])),
		Link:         LinkNumber(b[29]),
		UserID:       be.Uint32(b[30:]),
		MaxLinks:     b[34],
		MaxConns:     b[35],
	}
}

// DeleteLink ends one link or the whole group (RFC 7609, A.3.4). A client's
// request is only a notice: the server answers with a request of its own.
type DeleteLink struct {
	Header
	All     bool // such a request is never answered
	Orderly bool
	Link    LinkNumber // 0 with All
	Reason  Reason
}

const (
	flagAll     = 0x40
	flagOrderly = 0x20
)

// A Reason says why a link is deleted or, in a response, why it could not be.
type Reason uint32

// The reasons. The last two are for responses.
const (
	ReasonLostPath     Reason = 0x00010000
	ReasonOperator     Reason = 0x00020000
	ReasonProgram      Reason = 0x00030000
	ReasonProtocol     Reason = 0x00040000
	ReasonAsymmetric   Reason = 0x00050000
	ReasonUnknownLink  Reason = 0x00100000
	ReasonUnknownGroup Reason = 0x00200000
)

var reasonNames = map[Reason]string{
	0: "no reason", ReasonLostPath: "lost path", ReasonOperator: "ended by the operator",
	ReasonProgram: "ended by the program", ReasonProtocol: "protocol violation",
	ReasonAsymmetric: "asymmetric link no longer needed", ReasonUnknownLink: "unknown link",
	ReasonUnknownGroup: "unknown link group",
}

func (r Reason) String() string {
	if name, ok := reasonNames[r]; ok {
		return name
	}
	return fmt.Sprintf("Reason(%#08x)", uint32(r))
}

// Type implements [Message].
func (DeleteLink) Type() Type { return TypeDeleteLink }

// Append implements [Message].
func (m DeleteLink) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	w[3] |= flag(m.All, flagAll) | flag(m.Orderly, flagOrderly)
	w[4] = byte(m.Link)
	be.PutUint32(w[5:], uint32(m.Reason))
	return b
}

func parseDeleteLink(h Header, b []byte) DeleteLink {
	return DeleteLink{h, b[3]&flagAll != 0, b[3]&flagOrderly != 0, LinkNumber(b[4]), Reason(be.Uint32(b[5:]))}
}

// TestLink asks whether the link that carries it works (RFC 7609, A.3.8).
type TestLink struct {
	Header
	Data [16]byte // echoed in the response
}

// Type implements [Message].
func (TestLink) Type() Type { return TypeTestLink }

// Append implements [Message].
func (m TestLink) Append(b []byte, v Version) []byte {
	b, w := m.begin(b, m.Type(), v, MinLen)
	copy(w[4:], m.Data[:])
	return b
}
