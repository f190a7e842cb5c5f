//go:build !(linux && cgo && ibverbs)

package ibverbs

import (
	"fmt"

	"github.com/smcnet/smcnet/rdma"
)

// Built says whether this build can use a card.
const Built = false

// Open returns [ErrNotBuilt], with the name of the card.
func Open(p PortInfo) (rdma.Device, error) {
	return nil, fmt.Errorf("%s: %w", p.Device, ErrNotBuilt)
}
