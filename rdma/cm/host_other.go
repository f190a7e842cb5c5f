//go:build !linux

package cm

import (
	"errors"
	"fmt"
	"net/netip"
)

func hostNetwork() (Network, error) {
	return nil, fmt.Errorf("software RoCE needs Linux: %w", errors.ErrUnsupported)
}

func portHolder(netip.Addr) string { return "" }
