// Package clc encodes and decodes the Connection Layer Control messages that
// two SMC peers exchange on their TCP connection: RFC 7609 for SMC-R v1, and
// Linux's formats for SMC-D, v2 and v2.1.
//
//	client              server
//	Proposal  -------->
//	          <-------- Accept
//	Confirm   -------->
//
// Either side may send a Decline in place of its message. Both then use TCP.
package clc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// A Message is a [*Proposal], [*Accept], [*Confirm] or [*Decline].
type Message interface {
	// Append appends the message's wire form to b.
	Append(b []byte) []byte
}

// ErrMalformed is matched by every error about a message's content.
var ErrMalformed = errors.New("malformed CLC message")

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

const (
	typeProposal = 1
	typeAccept   = 2
	typeConfirm  = 3
	typeDecline  = 4

	headerLen  = 8
	trailerLen = 4

	// MaxLen bounds a message. The longest defined, a full Proposal, has 652 bytes.
	MaxLen = 4096

	eyeCatcherR = 0xE2D4C3D9 // "SMCR" in EBCDIC
	eyeCatcherD = 0xE2D4C3C4 // "SMCD"
)

var be = binary.BigEndian

func isEyeCatcher(b []byte) bool {
	return be.Uint32(b) == eyeCatcherR || be.Uint32(b) == eyeCatcherD
}

// Length checks a message's first 8 bytes and returns its whole length.
func Length(header []byte) (int, error) {
	if len(header) < headerLen {
		return 0, malformed("%d bytes are less than a header", len(header))
	}
	switch n := int(be.Uint16(header[5:])); {
	case !isEyeCatcher(header):
		return 0, malformed("no eye-catcher")
	case header[4] < typeProposal || header[4] > typeDecline:
		return 0, malformed("unknown type %d", header[4])
	case header[7]>>4 == 0:
		return 0, malformed("version 0")
	case n < declineV1Len || n > MaxLen:
		return 0, malformed("length %d is not from %d to %d", n, declineV1Len, MaxLen)
	default:
		return n, nil
	}
}

// Read reads one message and no byte beyond it: the program's data may follow
// a Decline at once. The error is io.EOF only if nothing was read.
func Read(r io.Reader) (Message, error) {
	b := make([]byte, headerLen, 256)
	if _, err := io.ReadFull(r, b); err != nil {
		return nil, err
	}
	n, err := Length(b)
	if err != nil {
		return nil, err
	}
	b = slices.Grow(b, n-headerLen)[:n]
	if _, err := io.ReadFull(r, b[headerLen:]); err == io.EOF {
		return nil, io.ErrUnexpectedEOF
	} else if err != nil {
		return nil, err
	}
	return Parse(b)
}

// Parse decodes b, which must be exactly one message.
func Parse(b []byte) (Message, error) {
	n, err := Length(b)
	if err != nil {
		return nil, err
	}
	if n != len(b) {
		return nil, malformed("%d bytes, but the header says %d", len(b), n)
	}
	body := b[: n-trailerLen : n-trailerLen]
	if !isEyeCatcher(b[len(body):]) {
		return nil, malformed("no trailer")
	}
	var m interface {
		Message
		parse(body []byte) error
	}
	switch b[4] {
	case typeProposal:
		m = new(Proposal)
	case typeAccept:
		m = new(Accept)
	case typeConfirm:
		m = new(Confirm)
	default:
		m = new(Decline)
	}
	if err := m.parse(body); err != nil {
		return nil, err
	}
	return m, nil
}

// frame appends a message of n zero bytes but for its header and trailer, and
// also returns the message alone.
func frame(b []byte, eyeCatcher uint32, kind byte, n int, version, flags uint8) (all, m []byte) {
	all = append(b, make([]byte, n)...)
	m = all[len(b):]
	be.PutUint32(m, eyeCatcher)
	m[4] = kind
	be.PutUint16(m[5:], uint16(n))
	m[7] = version<<4 | flags
	be.PutUint32(m[n-trailerLen:], eyeCatcher)
	return all, m
}

func bit(set bool, mask uint8) uint8 {
	if set {
		return mask
	}
	return 0
}

func uint24(b []byte) uint32 { return uint32(b[0])<<16 | uint32(be.Uint16(b[1:])) }

func putUint24(b []byte, v uint32) {
	b[0] = byte(v >> 16)
	be.PutUint16(b[1:], uint16(v))
}
