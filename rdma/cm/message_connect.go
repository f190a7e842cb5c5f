package cm

import (
	"fmt"
	"net/netip"

	"github.com/smcnet/smcnet/rdma"
)

// A guid names an adapter.
type guid [8]byte

// An endpoint is what a REQ and a REP both say about their sender.
type endpoint struct {
	guid guid
	qkey rdma.QKey // of no use to a reliable connection
	qpn  rdma.QPN

	// psn is the first that the sender expects to receive. In CLC and LLC it is
	// the other way round.
	psn rdma.PSN

	responderResources uint8 // READs that it will serve at once
	initiatorDepth     uint8 // READs that it will issue at once
	flowControl        bool
	rnrRetries         uint8 // for the peer's queue pair
	srq                bool
}

// A req asks for a connection. It leaves out the alternate path and the fields
// of other services.
type req struct {
	ids // the remote ID is 0
	endpoint
	serviceID uint64
	transport uint8

	remoteTimeout timeCode // how long the sender waits for an answer
	localTimeout  timeCode // how long the receiver should
	cmRetries     uint8
	retries       uint8 // for both queue pairs

	pkey                uint16
	mtu                 rdma.MTU
	localLID, remoteLID uint16
	localGID, remoteGID rdma.GID
	flowAndRate         uint32
	tos, hopLimit       uint8
	serviceLevel        uint8 // with the subnet-local flag
	ackTimeout          timeCode

	header  ipHeader
	private [MaxConnectData]byte
}

const (
	transportRC  = 0
	portSpaceTCP = 0x0106 << 16 // plus the port is the service ID
)

func (*req) attribute() attribute { return attrREQ }

func (m *req) String() string {
	service := fmt.Sprintf("service %#x", m.serviceID)
	if port, ok := m.port(); ok {
		service = fmt.Sprint("port ", port)
	}
	return fmt.Sprintf("REQ local %#x %s QP %#x PSN %#x MTU %v", m.local, service, m.qpn, m.psn, m.mtu)
}

func (m *req) port() (uint16, bool) { return uint16(m.serviceID), m.serviceID&^0xFFFF == portSpaceTCP }

func (m *req) parse(b *wire) {
	m.ids = ids{local: commID(be.Uint32(b[0:]))}
	m.serviceID, m.guid, m.qkey = be.Uint64(b[8:]), guid(b[16:]), rdma.QKey(be.Uint32(b[28:]))
	m.qpn, m.responderResources, m.initiatorDepth = rdma.QPN(b.get24(32)), b[35], b[39]
	m.remoteTimeout, m.transport, m.flowControl = timeCode(b[43]>>3), b[43]>>1&3, b[43]&1 != 0
	m.psn, m.localTimeout, m.retries = rdma.PSN(b.get24(44)), timeCode(b[47]>>3), b[47]&7
	m.pkey, m.mtu, m.rnrRetries = be.Uint16(b[48:]), rdma.MTU(b[50]>>4), b[50]&7
	m.cmRetries, m.srq = b[51]>>4, b[51]&8 != 0
	m.localLID, m.remoteLID = be.Uint16(b[52:]), be.Uint16(b[54:])
	m.localGID, m.remoteGID = rdma.GID(b[56:]), rdma.GID(b[72:])
	m.flowAndRate, m.tos, m.hopLimit = be.Uint32(b[88:]), b[92], b[93]
	m.serviceLevel, m.ackTimeout = b[94], timeCode(b[95]>>3)
	m.header = ipHeader(b[140:])
	copy(m.private[:], b[176:])
}

func (m *req) put(b *wire) {
	be.PutUint32(b[0:], uint32(m.local))
	be.PutUint64(b[8:], m.serviceID)
	copy(b[16:], m.guid[:])
	be.PutUint32(b[28:], uint32(m.qkey))
	b.put24(32, uint32(m.qpn))
	b[35], b[39] = m.responderResources, m.initiatorDepth
	b[43] = byte(m.remoteTimeout)<<3 | m.transport<<1 | bit(m.flowControl, 1)
	b.put24(44, uint32(m.psn))
	b[47] = byte(m.localTimeout)<<3 | m.retries
	be.PutUint16(b[48:], m.pkey)
	b[50], b[51] = byte(m.mtu)<<4|m.rnrRetries, m.cmRetries<<4|bit(m.srq, 8)
	be.PutUint16(b[52:], m.localLID)
	be.PutUint16(b[54:], m.remoteLID)
	copy(b[56:], m.localGID[:])
	copy(b[72:], m.remoteGID[:])
	be.PutUint32(b[88:], m.flowAndRate)
	b[92], b[93], b[94], b[95] = m.tos, m.hopLimit, m.serviceLevel, byte(m.ackTimeout)<<3
	copy(b[140:], m.header[:])
	copy(b[176:], m.private[:])
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

// An ipHeader is what the RDMA CM puts before the private data of a REQ.
type ipHeader [36]byte

func newIPHeader(src netip.AddrPort, dst netip.Addr) (h ipHeader) {
	h[1] = 6 << 4
	if dst.Is4() {
		h[1] = 4 << 4
	}
	be.PutUint16(h[2:], src.Port())
	// IPv4 follows twelve zeros, not the ::ffff: of a GID.
	size := dst.BitLen() / 8
	copy(h[20-size:20], src.Addr().AsSlice())
	copy(h[36-size:], dst.AsSlice())
	return h
}

func (h *ipHeader) addresses() (src netip.AddrPort, dst netip.Addr, ok bool) {
	size := 16
	if h[1]>>4 == 4 {
		size = 4
	}
	from, _ := netip.AddrFromSlice(h[20-size : 20])
	dst, _ = netip.AddrFromSlice(h[36-size:])
	return netip.AddrPortFrom(from, be.Uint16(h[2:])), dst, h[0] == 0 && (size == 4 || h[1]>>4 == 6)
}

// A rep accepts a connection.
type rep struct {
	ids
	endpoint
	ackDelay timeCode
	failover uint8
	private  [MaxAcceptData]byte
}

func (*rep) attribute() attribute { return attrREP }
func (m *rep) String() string     { return fmt.Sprintf("REP %v QP %#x PSN %#x", m.ids, m.qpn, m.psn) }

func (m *rep) parse(b *wire) {
	m.ids.parse(b)
	m.qkey, m.qpn, m.psn = rdma.QKey(be.Uint32(b[8:])), rdma.QPN(b.get24(12)), rdma.PSN(b.get24(20))
	m.responderResources, m.initiatorDepth = b[24], b[25]
	m.ackDelay, m.failover, m.flowControl = timeCode(b[26]>>3), b[26]>>1&3, b[26]&1 != 0
	m.rnrRetries, m.srq, m.guid = b[27]>>5, b[27]&0x10 != 0, guid(b[28:])
	copy(m.private[:], b[36:])
}

func (m *rep) put(b *wire) {
	m.ids.put(b)
	be.PutUint32(b[8:], uint32(m.qkey))
	b.put24(12, uint32(m.qpn))
	b.put24(20, uint32(m.psn))
	b[24], b[25] = m.responderResources, m.initiatorDepth
	b[26] = byte(m.ackDelay)<<3 | m.failover<<1 | bit(m.flowControl, 1)
	b[27] = m.rnrRetries<<5 | bit(m.srq, 0x10)
	copy(b[28:], m.guid[:])
	copy(b[36:], m.private[:])
}
