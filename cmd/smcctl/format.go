package main

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

func hex8(n uint32) string { return fmt.Sprintf("%08x", n) }

func decimal[T int | int64 | uint64 | uint8](n T) string { return strconv.FormatUint(uint64(n), 10) }

func choose(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

// abbreviate writes a number in at most six characters, in powers of base.
func abbreviate(n, base float64) string {
	const units = "KMGTPE"
	if n < 999.5 {
		return strconv.FormatFloat(n, 'f', 0, 64)
	}
	unit := 0
	for n /= base; n >= 999.95 && unit < len(units)-1; n /= base {
		unit++
	}
	return strconv.FormatFloat(n, 'f', 1, 64) + units[unit:unit+1]
}

// byteSize is for the sizes of buffers, which are about powers of two.
func byteSize[T int | int64](n T) string {
	return strings.Replace(abbreviate(float64(n), 1024), ".0", "", 1)
}

// roleName is a role as smc-tools have it.
func roleName(role string) string { return map[string]string{"client": "CLNT", "server": "SERV"}[role] }

// gidName writes a GID as an address, or for smc-tools in all its digits.
func (s *scope) gidName(gid string) string {
	if a, err := netip.ParseAddr(gid); err == nil && s.legacy {
		return netip.AddrFrom16(a.As16()).StringExpanded()
	}
	return gid
}

func plural(n uint64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func addressName(a netip.AddrPort) string { return choose(a.IsValid(), a.String(), "") }
