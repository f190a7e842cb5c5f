package smc

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/smcnet/smcnet/clc"
	"github.com/smcnet/smcnet/rmb"
)

// Config holds the settings of a [Stack]. The zero value is the defaults. Each
// field names the variable from which [ConfigFromEnv] takes it.
type Config struct {
	// Modes are those to offer (SMC_MODES). Empty means SMC-D and SMC-R, and
	// ModeTCP alone turns SMC off. TCP always remains as the fallback.
	Modes []Mode
	// PNET gives PNET-IDs to interfaces by name, on top of the host's table (SMC_PNET).
	PNET map[string]string
	// UEIDs are up to 8 user EIDs, of which a peer must have one (SMC_UEID).
	// Empty means the built-in "SMCNET" and the machine's own EID.
	UEIDs []string
	// Dir is a directory shared with other containers, for SMC-D across network
	// namespaces (SMC_DIR). Whoever can write to it is trusted.
	Dir string
	// TCPOption sends the SMC option in SYNs, which kernel and z/OS peers need
	// (SMC_TCP_OPTION). It takes privilege.
	TCPOption bool

	// ReadBuffer is the size of each connection's ring (SMC_RCVBUF), and
	// WriteBuffer that of its send buffer, which only SMC-R has (SMC_SNDBUF).
	// They are rounded up to a power of two from 16 KiB to 64 MiB. Zero means 256 KiB.
	ReadBuffer, WriteBuffer int
	// MemoryLimit caps the summed sizes of the stack's own rings (SMC_MEMORY_LIMIT).
	// At the limit new connections are TCP. Zero means a quarter of RAM, or of
	// the cgroup's limit.
	MemoryLimit int64

	// Debug logs every event to standard error (SMC_DEBUG).
	Debug bool
	// Logger gets the events instead, whether or not Debug is set: faults at
	// level Warn, the first fallback for each reason at Info, and each
	// connection and link at Debug. With neither, the stack prints nothing.
	Logger *slog.Logger
	// NoControl hides the stack from smcctl (SMC_CONTROL=0). Otherwise the
	// process's own user and root can list, trace and steer it.
	NoControl bool
}

const (
	defaultBuffer = 256 << 10
	defaultUEID   = "SMCNET"
	maxUEIDs      = 8 // what a Proposal holds
)

// settings is a Config that has been checked, with its defaults filled in.
type settings struct {
	Config
	smcd, smcr bool
	ueids      []clc.EID
}

func (c Config) settings() (settings, error) {
	s := settings{
		Config: c,
		smcd:   len(c.Modes) == 0 || slices.Contains(c.Modes, ModeSMCD),
		smcr:   len(c.Modes) == 0 || slices.Contains(c.Modes, ModeSMCR),
	}
	if len(c.Modes) > 0 && slices.Max(c.Modes) > ModeSMCR {
		return s, fmt.Errorf("SMC_MODES: %v is not a mode", slices.Max(c.Modes))
	}
	if err := s.setUEIDs(); err != nil {
		return s, fmt.Errorf("SMC_UEID: %w", err)
	}
	if c.Dir != "" {
		if info, err := os.Stat(c.Dir); err != nil {
			return s, fmt.Errorf("SMC_DIR must name a directory: %w", err)
		} else if !info.IsDir() {
			return s, fmt.Errorf("SMC_DIR must name a directory, and %q is a file", c.Dir)
		}
	}
	for name, size := range map[string]*int{"SMC_RCVBUF": &s.ReadBuffer, "SMC_SNDBUF": &s.WriteBuffer} {
		if *size < 0 || *size > rmb.MaxSize {
			return s, fmt.Errorf("%s: %d bytes is out of range: use a size up to 64MiB, such as 256k", name, *size)
		}
		*size = rmb.SizeClass(cmp.Or(*size, defaultBuffer))
	}
	switch {
	case c.MemoryLimit == 0:
		s.MemoryLimit = availableMemory() / 4
	case c.MemoryLimit < rmb.MinSize:
		return s, fmt.Errorf("SMC_MEMORY_LIMIT: %d bytes is less than one ring: use 16k or more, such as 512MiB", c.MemoryLimit)
	}
	switch {
	case c.Logger != nil:
	case c.Debug:
		s.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	default:
		s.Logger = slog.New(slog.DiscardHandler)
	}
	return s, nil
}

func (s *settings) setUEIDs() error {
	names := s.UEIDs
	if len(names) == 0 {
		names = []string{defaultUEID}
	}
	for _, name := range names {
		eid, err := clc.ParseEID(name)
		if err != nil {
			return err
		}
		if !slices.Contains(s.ueids, eid) {
			s.ueids = append(s.ueids, eid)
		}
		if len(s.ueids) > maxUEIDs {
			return fmt.Errorf("at most %d EIDs fit a Proposal", maxUEIDs)
		}
	}
	return nil
}
