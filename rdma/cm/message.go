package cm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/smcnet/smcnet/rdma"
	"github.com/smcnet/smcnet/rdma/mad"
)

const (
	classVersion = 2
	messageLen   = 232 // the data of one datagram
)

// An attribute is the kind of a message.
type attribute = uint16

const (
	attrREQ attribute = 0x10 + iota
	attrMRA
	attrREJ
	attrREP
	attrRTU
	attrDREQ
	attrDREP
)

// The most private data in each message, in bytes. The receiver always gets
// this much, filled with zeros.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

var be = binary.BigEndian

// A commID names one end of a connection. It is never 0.
type commID uint32

// ids starts every message. "Local" is the sender.
type ids struct{ local, remote commID }

func (i *ids) parse(b *wire) { *i = ids{commID(be.Uint32(b[0:])), commID(be.Uint32(b[4:]))} }

func (i ids) put(b *wire) {
	be.PutUint32(b[0:], uint32(i.local))
	be.PutUint32(b[4:], uint32(i.remote))
}

func (i ids) commIDs() ids   { return i }
func (i ids) reversed() ids  { return ids{i.remote, i.local} }
func (i ids) String() string { return fmt.Sprintf("local %#x remote %#x", i.local, i.remote) }

// A timeCode stands for 4.096 us times two to its power. It has five bits.
type timeCode uint8

func (c timeCode) duration() time.Duration { return 4096 * time.Nanosecond << c }

// A wire is an encoded message.
type wire [messageLen]byte

func (b *wire) get24(at int) uint32 { return be.Uint32(b[at:]) >> 8 }

func (b *wire) put24(at int, v uint32) { b[at], b[at+1], b[at+2] = byte(v>>16), byte(v>>8), byte(v) }

type message interface {
	fmt.Stringer
	attribute() attribute
	commIDs() ids
	parse(*wire)
	put(*wire)
}

var errMessage = errors.New("cm: not a known message")

func parse(attr attribute, data []byte) (message, error) {
	var m message
	switch attr {
	case attrREQ:
		m = new(req)
	case attrMRA:
		m = new(mra)
	case attrREJ:
		m = new(rej)
	case attrREP:
		m = new(rep)
	case attrRTU:
		m = new(rtu)
	case attrDREQ:
		m = new(dreq)
	case attrDREP:
		m = new(drep)
	}
	if m == nil || len(data) != messageLen {
		return nil, errMessage
	}
	m.parse((*wire)(data))
	return m, nil
}

func encode(m message) []byte {
	var b wire
	m.put(&b)
	return b[:]
}

// Describe returns one line about a management datagram of any class, such as a
// [mad.Snooper] yields.
func Describe(datagram []byte) string {
	var p mad.Packet
	if err := p.Parse(datagram); err != nil {
		return err.Error()
	}
	if m, err := parse(p.Attribute, p.Data); err == nil && p.Class == mad.ClassCM && p.Version == classVersion && p.Method == mad.Send {
		return m.String()
	}
	return p.String()
}

// A subject says which message an MRA or a REJ is about.
type subject uint8

const (
	aboutREQ subject = iota
	aboutREP
	aboutOther
)

// An mra asks for more time.
type mra struct {
	ids
	about subject
	time  timeCode
}

func (*mra) attribute() attribute { return attrMRA }
func (m *mra) String() string     { return fmt.Sprintf("MRA %v wait %v", m.ids, m.time.duration()) }

func (m *mra) parse(b *wire) {
	m.ids.parse(b)
	m.about, m.time = subject(b[8]>>6), timeCode(b[9]>>3)
}

func (m *mra) put(b *wire) {
	m.ids.put(b)
	b[8], b[9] = byte(m.about)<<6, byte(m.time)<<3
}

// A rej refuses or withdraws a connection.
type rej struct {
	ids
	about   subject
	reason  Reason
	info    []byte
	private [MaxRejectData]byte
}

const maxRejectInfo = 72

func (*rej) attribute() attribute { return attrREJ }
func (m *rej) String() string     { return fmt.Sprintf("REJ %v: %v", m.ids, m.reason) }

func (m *rej) parse(b *wire) {
	m.ids.parse(b)
	m.about, m.reason = subject(b[8]>>6), Reason(be.Uint16(b[10:]))
	m.info = b[12:][:min(b[9]>>1, maxRejectInfo)]
	copy(m.private[:], b[84:])
}

func (m *rej) put(b *wire) {
	m.ids.put(b)
	b[8], b[9] = byte(m.about)<<6, byte(copy(b[12:][:maxRejectInfo], m.info))<<1
	be.PutUint16(b[10:], uint16(m.reason))
	copy(b[84:], m.private[:])
}

// An rtu says that the requester is ready to use the connection.
type rtu struct{ ids }

func (*rtu) attribute() attribute { return attrRTU }
func (m *rtu) String() string     { return "RTU " + m.ids.String() }

// A dreq asks to disconnect.
type dreq struct {
	ids
	remoteQPN rdma.QPN
}

func (*dreq) attribute() attribute { return attrDREQ }
func (m *dreq) String() string     { return fmt.Sprintf("DREQ %v remote QP %#x", m.ids, m.remoteQPN) }

func (m *dreq) parse(b *wire) {
	m.ids.parse(b)
	m.remoteQPN = rdma.QPN(b.get24(8))
}

func (m *dreq) put(b *wire) {
	m.ids.put(b)
	b.put24(8, uint32(m.remoteQPN))
}

// A drep answers a dreq.
type drep struct{ ids }

func (*drep) attribute() attribute { return attrDREP }
func (m *drep) String() string     { return "DREP " + m.ids.String() }
