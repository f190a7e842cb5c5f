package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	rmppEnd     = 36             // where the RMPP header ends
	rmppPayload = Size - rmppEnd // what a full segment counts for in RMPP's lengths
	rmppVersion = 1

	flagActive = 0x01
	flagFirst  = 0x02
	flagLast   = 0x04
	shiftTime  = 3
	noTime     = 31
)

// An RMPPType is the role of a datagram in a transfer.
type RMPPType uint8

// The types.
const (
	RMPPData RMPPType = iota + 1
	RMPPAck
	RMPPStop
	RMPPAbort
)

var rmppTypeNames = map[RMPPType]string{RMPPData: "DATA", RMPPAck: "ACK", RMPPStop: "STOP", RMPPAbort: "ABORT"}

func (t RMPPType) String() string { return name(rmppTypeNames, t, "type") }

// An RMPPStatus says why a transfer was stopped or aborted.
type RMPPStatus uint8

// The statuses. The first goes with STOP, and the others with ABORT.
const (
	RMPPNoResources    RMPPStatus = 1
	RMPPTooSlow        RMPPStatus = 118
	RMPPBadLength      RMPPStatus = 119
	RMPPBadFirst       RMPPStatus = 120
	RMPPBadType        RMPPStatus = 121
	RMPPWindowTooSmall RMPPStatus = 122
	RMPPSegmentTooBig  RMPPStatus = 123
	RMPPBadStatus      RMPPStatus = 124
	RMPPBadVersion     RMPPStatus = 125
	RMPPTooManyRetries RMPPStatus = 126
	RMPPUnspecified    RMPPStatus = 127
)

var rmppStatusNames = map[RMPPStatus]string{
	RMPPNoResources:    "the receiver has no room for the message",
	RMPPTooSlow:        "the transfer took too long",
	RMPPBadLength:      "the length disagrees with the last segment",
	RMPPBadFirst:       "the first flag disagrees with the segment number",
	RMPPBadType:        "unknown RMPP type",
	RMPPWindowTooSmall: "the window ends before the acknowledged segment",
	RMPPSegmentTooBig:  "a segment was acknowledged that cannot have been sent",
	RMPPBadStatus:      "illegal RMPP status",
	RMPPBadVersion:     "unsupported RMPP version",
	RMPPTooManyRetries: "too many retries",
	RMPPUnspecified:    "no reason given",
}

func (s RMPPStatus) String() string { return name(rmppStatusNames, s, "RMPP status") }

// An RMPPHeader follows the common header in the classes that have RMPP.
type RMPPHeader struct {
	Version             uint8
	Type                RMPPType
	Time                uint8 // five bits
	Active, First, Last bool
	Status              RMPPStatus
	Segment             uint32 // from 1; in an ACK, the highest received in order

	// Length is, in DATA, that of the transfer on the first segment and its own
	// on the last. In an ACK it is the highest segment that may be sent.
	Length uint32
}

// A Packet is one datagram, as a snooper sees it.
type Packet struct {
	Header
	RMPP        RMPPHeader // zero in a class without RMPP, like ClassHeader
	ClassHeader []byte
	Data        []byte
}

// Errors of Parse.
var (
	ErrLength      = errors.New("mad: datagram is not 256 bytes long")
	ErrBaseVersion = errors.New("mad: unknown base version")
)

// Parse decodes a datagram. The slices of p point into b.
func (p *Packet) Parse(b []byte) error {
	switch {
	case len(b) != Size:
		return ErrLength
	case b[0] != baseVersion:
		return ErrBaseVersion
	}
	*p = Packet{Header: parseHeader(b)}
	offset := p.Class.dataOffset()
	p.Data = b[offset:]
	if p.Class.HasRMPP() {
		be, flags := binary.BigEndian, b[26]
		p.ClassHeader = b[rmppEnd:offset:offset]
		p.RMPP = RMPPHeader{
			Version: b[24], Type: RMPPType(b[25]), Time: flags >> shiftTime,
			Active: flags&flagActive != 0, First: flags&flagFirst != 0, Last: flags&flagLast != 0,
			Status: RMPPStatus(b[27]), Segment: be.Uint32(b[28:]), Length: be.Uint32(b[32:]),
		}
	}
	return nil
}

// Append appends the datagram, with its slices cut or filled with zeros to fit.
func (p *Packet) Append(b []byte) []byte {
	var d [Size]byte
	p.append(d[:0])
	offset := p.Class.dataOffset()
	copy(d[offset:], p.Data)
	if r := &p.RMPP; p.Class.HasRMPP() {
		flags := r.Time<<shiftTime | bit(r.Active, flagActive) | bit(r.First, flagFirst) | bit(r.Last, flagLast)
		d[24], d[25], d[26], d[27] = r.Version, byte(r.Type), flags, byte(r.Status)
		binary.BigEndian.PutUint32(d[28:], r.Segment)
		binary.BigEndian.PutUint32(d[32:], r.Length)
		copy(d[rmppEnd:offset], p.ClassHeader)
	}
	return append(b, d[:]...)
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

// String describes the headers in one line.
func (p *Packet) String() string {
	s := fmt.Sprintf("class %#02x v%d %v attribute %#x tid %#x", uint8(p.Class), p.Version, p.Method, p.Attribute, uint64(p.TID))
	if p.Status != StatusOK {
		s += fmt.Sprintf(" (%v)", p.Status)
	}
	switch r := &p.RMPP; {
	case !r.Active:
	case r.Type == RMPPData:
		s += fmt.Sprintf(" RMPP DATA %d length %d", r.Segment, r.Length)
	case r.Type == RMPPAck:
		s += fmt.Sprintf(" RMPP ACK %d window %d", r.Segment, r.Length)
	default:
		s += fmt.Sprintf(" RMPP %v (%v)", r.Type, r.Status)
	}
	return s
}

// control returns an ACK, STOP or ABORT that goes the same way as p.
func (p *Packet) control(t RMPPType, status RMPPStatus) *Packet {
	return &Packet{
		Header:      p.Header,
		ClassHeader: p.ClassHeader,
		RMPP:        RMPPHeader{Version: rmppVersion, Type: t, Time: noTime, Active: true, Status: status},
	}
}

// answer returns an ACK, STOP or ABORT for the sender of p.
func (p *Packet) answer(t RMPPType, status RMPPStatus) *Packet {
	a := p.control(t, status)
	a.Method ^= responseBit
	return a
}

// ack returns an ACK for the sender of p.
func (p *Packet) ack(segment, window uint32) *Packet {
	a := p.answer(RMPPAck, 0)
	a.RMPP.Segment, a.RMPP.Length = segment, window
	return a
}
