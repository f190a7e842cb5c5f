package linkgroup

import (
	"github.com/smcnet/smcnet/llc"
	"github.com/smcnet/smcnet/rdma"
)

// A GroupKind tells how redundant the links of an SMC-R group are.
type GroupKind uint8

// The kinds, numbered as in Linux.
const (
	NoLinks         GroupKind = iota
	Single                    // one link
	Symmetric                 // two links, and two devices at each end
	AsymmetricPeer            // two links that share the peer's device
	AsymmetricLocal           // two links that share ours
)

func (k GroupKind) String() string {
	switch k {
	case Single:
		return "single"
	case Symmetric:
		return "symmetric"
	case AsymmetricPeer:
		return "asymmetric peer"
	case AsymmetricLocal:
		return "asymmetric local"
	}
	return "none"
}

// RoCEGroupInfo describes an SMC-R link group at one moment.
type RoCEGroupInfo struct {
	ID        uint32
	Role      Role
	Kind      GroupKind
	PNET      string
	Peer      RoCEPeer
	Conns     int    // with those in a handshake or not yet closed at both ends
	RMBs      int    // ours
	PeerRMBs  int    // in the rtoken table
	Preferred string // the device given to [RoCE.Migrate]
	Links     []LinkInfo
	GroupCounters
}

// GroupCounters count from the start of a link group.
type GroupCounters struct {
	LinksAdded, LinksLost uint64
	Failovers             uint64 // connections moved off a failed link
	Migrations            uint64 // connections moved between working links
	Dropped               uint64 // messages that were malformed or had no taker
}

// LinkInfo describes a link at one moment.
type LinkInfo struct {
	Number             llc.LinkNumber
	State              LinkState
	Device             string
	Port               uint8
	GID, PeerGID       rdma.GID
	QPN, PeerQPN       rdma.QPN
	UserID, PeerUserID uint32
	MTU                rdma.MTU
	Conns              int // that send on it
	LinkCounters
}

// LinkCounters count from the start of a link.
type LinkCounters struct {
	BytesSent, BytesReceived uint64
	Writes                   uint64 // RDMA WRITEs posted
	CDCSent, CDCReceived     uint64
	LLCSent, LLCReceived     uint64
	Completions, Batches     uint64 // their ratio is the mean size of a batch
}

// Groups describes the link groups, oldest first.
func (m *RoCE) Groups() (infos []RoCEGroupInfo) {
	for _, g := range m.allGroups() {
		g.mu.Lock()
		info := RoCEGroupInfo{
			ID: g.id, Role: g.role, Kind: g.kind(), PNET: g.pnet, Peer: g.peer,
			Conns: g.users, RMBs: len(g.rmbs()), PeerRMBs: g.rtokens.Len(), GroupCounters: g.counters,
		}
		if g.preferred != nil {
			info.Preferred = g.preferred.port.Device
		}
		for _, l := range g.links {
			info.Links = append(info.Links, l.info())
		}
		g.mu.Unlock()
		infos = append(infos, info)
	}
	return infos
}

// Link describes the link on which the connection sends, or once it has ended
// the one on which it last received.
func (c *RoCEConn) Link() LinkInfo {
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	if c.link != nil {
		return c.link.info()
	}
	return c.rx.link.info()
}

// Err returns why the connection was reset from this side or lost its links,
// or nil.
func (c *RoCEConn) Err() error {
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	return c.broken
}

func (l *link) info() LinkInfo {
	return LinkInfo{
		Number: l.number, State: l.state, Device: l.device.port.Device, Port: l.device.port.Number,
		GID: l.local.GID, PeerGID: l.peer.GID, QPN: l.local.QPN, PeerQPN: l.peer.QPN,
		UserID: l.userID(), PeerUserID: l.peerUID, MTU: l.peer.MTU, Conns: l.conns, LinkCounters: l.counters,
	}
}

// kind needs mu.
func (g *roceGroup) kind() GroupKind {
	kind := NoLinks
	for i, l := range g.links {
		if l.state != LinkActive {
			continue
		}
		kind = max(kind, Single)
		for _, other := range g.links[:i] {
			switch {
			case other.state != LinkActive:
			case l.disjoint(other):
				return Symmetric
			case l.device == other.device:
				kind = AsymmetricLocal
			default:
				kind = AsymmetricPeer
			}
		}
	}
	return kind
}
