// Package llc holds the Link Layer Control protocol of SMC-R (RFC 7609, 3.5 and
// A.3): the messages with which two ends set up links and tell each other of
// their buffers. It does no I/O.
//
// Version 2 is as Linux implements it, and so is version 1 where Linux and the
// RFC's figures differ.
package llc

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/smcnet/smcnet/rdma"
)

// The lengths of a message. Only version 2 has any above MinLen.
const (
	MinLen = 44
	MaxLen = 8192
)

// Errors of [Parse].
var (
	ErrMalformed   = errors.New("malformed LLC message")
	ErrUnknownType = errors.New("unknown type of LLC message")
)

// A Version is that of the link group: 1 or 2.
type Version uint8

// The versions.
const (
	V1 Version = 1
	V2 Version = 2
)

// MaxLen returns the length of the longest message of the version.
func (v Version) MaxLen() int {
	if v == V2 {
		return MaxLen
	}
	return MinLen
}

// A Type is the operation of a message.
type Type uint8

// The types.
const (
	TypeConfirmLink     Type = 1
	TypeAddLink         Type = 2
	TypeAddLinkCont     Type = 3 // version 1 only
	TypeDeleteLink      Type = 4
	TypeRequestAddLink  Type = 5 // version 2 only
	TypeConfirmRKey     Type = 6
	TypeTestLink        Type = 7
	TypeConfirmRKeyCont Type = 8 // version 1 only
	TypeDeleteRKey      Type = 9
)

var typeNames = map[Type]string{
	TypeConfirmLink: "CONFIRM LINK", TypeAddLink: "ADD LINK", TypeAddLinkCont: "ADD LINK CONT",
	TypeDeleteLink: "DELETE LINK", TypeRequestAddLink: "REQUEST ADD LINK", TypeConfirmRKey: "CONFIRM RKEY",
	TypeTestLink: "TEST LINK", TypeConfirmRKeyCont: "CONFIRM RKEY CONT", TypeDeleteRKey: "DELETE RKEY",
}

func (t Type) String() string {
	if name, ok := typeNames[t]; ok {
		return name
	}
	return fmt.Sprintf("Type(%d)", uint8(t))
}

// A Message is one of this package's message structs.
type Message interface {
	Type() Type
	// IsResponse tells a response from a request.
	IsResponse() bool
	// Append appends the message in the form of version v. It leaves out the
	// entries of a list that the form has no room for.
	Append(b []byte, v Version) []byte
}

// A Header is what every message has besides its type.
type Header struct {
	Response bool
}

// IsResponse implements [Message].
func (h Header) IsResponse() bool { return h.Response }

const (
	flagResponse = 0x80
	typeV2       = 0x20
)

// begin appends a message of n bytes, of which it fills in the header. It
// returns all of b, and the message.
func (h Header) begin(b []byte, t Type, v Version, n int) (all, w []byte) {
	n = max(n, MinLen)
	all = append(b, make([]byte, n)...)
	w = all[len(b):]
	w[0], w[3] = byte(t), flag(h.Response, flagResponse)
	if v == V2 {
		w[0] |= typeV2
	}
	// Linux sends a v2 length in its own byte order, and takes either.
	binary.LittleEndian.PutUint16(w[1:], uint16(n))
	return all, w
}

// Parse decodes the payload of one SEND. The result does not refer to b.
func Parse(b []byte) (Message, Version, error) {
	if len(b) < MinLen || len(b) > MaxLen {
		return nil, 0, fmt.Errorf("%w: %d bytes", ErrMalformed, len(b))
	}
	t, v := Type(b[0]&0x0F), V1
	switch b[0] & 0xF0 {
	case 0:
		if b[1] != MinLen || len(b) != MinLen {
			return nil, 0, fmt.Errorf("%w: version 1 with %d bytes and length %d", ErrMalformed, len(b), b[1])
		}
	case typeV2:
		v = V2 // the length is in the sender's byte order, so only len(b) counts
	default:
		t = 0
	}
	h := Header{Response: b[3]&flagResponse != 0}
	var m Message
	ok := true
	switch {
	case t == TypeConfirmLink:
		m = parseConfirmLink(h, b)
	case t == TypeAddLink:
		m, ok = parseAddLink(h, b, v)
	case t == TypeAddLinkCont && v == V1:
		m = parseAddLinkCont(h, b)
	case t == TypeDeleteLink:
		m = parseDeleteLink(h, b)
	case t == TypeRequestAddLink && v == V2:
		m, ok = parseRequestAddLink(h, b)
	case t == TypeConfirmRKey:
		m = parseConfirmRKey(h, b)
	case t == TypeTestLink:
		m = TestLink{h, [16]byte(b[4:])}
	case t == TypeConfirmRKeyCont && v == V1:
		m = parseConfirmRKeyCont(h, b)
	case t == TypeDeleteRKey:
		m, ok = parseDeleteRKey(h, b, v)
	default:
		return nil, 0, fmt.Errorf("%w: %#02x", ErrUnknownType, b[0])
	}
	if !ok {
		return nil, 0, fmt.Errorf("%w: the list of a %v does not fit its %d bytes", ErrMalformed, t, len(b))
	}
	return m, v, nil
}

// A LinkNumber names a link within its group. The server chooses it. It is
// never zero.
type LinkNumber uint8

var be = binary.BigEndian

func flag(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

func put24[T rdma.QPN | rdma.PSN](w []byte, n T) { w[0], w[1], w[2] = byte(n>>16), byte(n>>8), byte(n) }

func get24(b []byte) uint32 { return uint32(b[0])<<16 | uint32(b[1])<<8 | uint32(b[2]) }

func atMost[T any](list []T, n int) []T { return list[:min(len(list), n)] }
