package smc

import (
	"fmt"
	"strings"
)

// A Mode is the way a connection's data travels.
type Mode uint8

// The modes.
const (
	ModeTCP  Mode = iota // plain TCP
	ModeSMCD             // shared memory on one host
	ModeSMCR             // RDMA over RoCE
)

// String returns "TCP", "SMC-D" or "SMC-R".
func (m Mode) String() string {
	switch m {
	case ModeTCP:
		return "TCP"
	case ModeSMCD:
		return "SMC-D"
	case ModeSMCR:
		return "SMC-R"
	}
	return fmt.Sprintf("Mode(%d)", uint8(m))
}

// MarshalText returns the same as String.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText takes a mode's name in any case, with or without the hyphen.
func (m *Mode) UnmarshalText(text []byte) error {
	switch strings.NewReplacer("-", "", "_", "", " ", "").Replace(strings.ToLower(string(text))) {
	case "tcp":
		*m = ModeTCP
	case "smcd":
		*m = ModeSMCD
	case "smcr":
		*m = ModeSMCR
	default:
		return fmt.Errorf("%q is not a mode: use smcd, smcr or tcp", text)
	}
	return nil
}

// Info describes a connection.
type Info struct {
	Mode Mode

	// Fallback says in words why the mode is TCP, and is empty otherwise.
	Fallback string
	// Diagnosis is the code that Linux has for that reason. If PeerDeclined is
	// set, it is the code that the peer sent.
	Diagnosis    uint32
	PeerDeclined bool

	// FirstContact says that the connection made its link group.
	FirstContact bool
	// ReadBuffer and PeerBuffer are the capacities in bytes of our ring and of
	// the peer's. They are zero for TCP.
	ReadBuffer, PeerBuffer int
}
