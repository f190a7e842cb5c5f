package linkgroup

// A groupKind tells how redundant the links of an SMC-R group are.
type groupKind uint8

// The kinds, numbered as in Linux.
const (
	noLinks         groupKind = iota
	single                    // one link
	symmetric                 // two links, and two devices at each end
	asymmetricPeer            // two links that share the peer's device
	asymmetricLocal           // two links that share ours
)

func (k groupKind) String() string {
	switch k {
	case single:
		return "single"
	case symmetric:
		return "symmetric"
	case asymmetricPeer:
		return "asymmetric peer"
	case asymmetricLocal:
		return "asymmetric local"
	}
	return "none"
}

// kind needs mu.
func (g *roceGroup) kind() groupKind {
	kind := noLinks
	for i, l := range g.links {
		if l.state != linkActive {
			continue
		}
		kind = max(kind, single)
		for _, other := range g.links[:i] {
			switch {
			case other.state != linkActive:
			case l.disjoint(other):
				return symmetric
			case l.device == other.device:
				kind = asymmetricLocal
			default:
				kind = asymmetricPeer
			}
		}
	}
	return kind
}
