package cdc

import (
	"encoding/binary"
	"errors"
)

const (
	// Type is the first byte of a CDC message, which tells it from LLC.
	Type = 0xFE
	// MessageLen is the length of the SMC-R form.
	MessageLen = 44
)

// ErrMalformed reports bytes that are not a CDC message.
var ErrMalformed = errors.New("malformed CDC message")

// An AlertToken names a connection within its link group. The receiver of a
// message chose it. It is never zero.
type AlertToken uint32

// A Seq numbers the messages of one direction of a connection, from 1.
type Seq uint16

// Before reports whether s was sent earlier than t, allowing for wrapping.
func (s Seq) Before(t Seq) bool { return int16(s-t) < 0 }

// A Message is the SMC-R form (RFC 7609, A.4). It carries the sender's whole
// state, so only the newest one matters.
type Message struct {
	Seq      Seq
	Token    AlertToken
	Producer Cursor // where the sender will next write in the receiver's ring
	Consumer Cursor // where the sender will next read in its own
	Flags    Flags
}

// Append appends the message's MessageLen bytes to b.
func (m Message) Append(b []byte) []byte {
	var w [MessageLen]byte
	w[0], w[1] = Type, MessageLen
	binary.BigEndian.PutUint16(w[2:], uint16(m.Seq))
	binary.BigEndian.PutUint32(w[4:], uint32(m.Token))
	binary.BigEndian.PutUint16(w[10:], m.Producer.Wrap)
	binary.BigEndian.PutUint32(w[12:], m.Producer.Offset)
	binary.BigEndian.PutUint16(w[18:], m.Consumer.Wrap)
	binary.BigEndian.PutUint32(w[20:], m.Consumer.Offset)
	binary.BigEndian.PutUint16(w[24:], uint16(m.Flags))
	return append(b, w[:]...)
}

// Parse decodes the SMC-R form. The cursors are the peer's word: check them
// with [Cursor.Distance].
func Parse(b []byte) (Message, error) {
	if len(b) < MessageLen || b[0] != Type || b[1] != MessageLen {
		return Message{}, ErrMalformed
	}
	be := binary.BigEndian
	return Message{
		Seq:      Seq(be.Uint16(b[2:])),
		Token:    AlertToken(be.Uint32(b[4:])),
		Producer: Cursor{be.Uint16(b[10:]), be.Uint32(b[12:])},
		Consumer: Cursor{be.Uint16(b[18:]), be.Uint32(b[20:])},
		Flags:    Flags(be.Uint16(b[24:])),
	}, nil
}
