package cdc

import "fmt"

// Flags holds both flag bytes of a message: the producer flags in the high
// byte and the connection state flags in the low one (RFC 7609, A.4).
type Flags uint16

// Producer flags.
const (
	WriteBlocked       Flags = 0x8000 // B: the receiver's ring is full
	UrgentPending      Flags = 0x4000 // P
	UrgentPresent      Flags = 0x2000 // U: the byte before the producer cursor is urgent
	UpdateRequested    Flags = 0x1000 // R: the sender wants the consumer cursor
	FailoverValidation Flags = 0x0800 // F: only the sequence number and token count
)

// Connection state flags. Once sent, they are repeated in every later message.
const (
	DoneWriting   Flags = 0x80 // D
	ConnClosed    Flags = 0x40 // C
	AbnormalClose Flags = 0x20 // A

	// Final is the flags after which their sender never writes again.
	Final = ConnClosed | AbnormalClose
	// Closing is all the connection state flags.
	Closing = DoneWriting | Final
)

// String formats the flags as smcss does.
func (f Flags) String() string { return fmt.Sprintf("%02x:%02x", byte(f>>8), byte(f)) }
