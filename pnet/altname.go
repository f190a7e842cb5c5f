package pnet

import (
	"crypto/rand"
	"fmt"
	"strings"
)

// Without the kernel's table, each entry is an alternative interface name:
//
//	smc-pnet.NET1.self.K3XQ7ZPA   on the interface itself; the tail makes it unique
//	smc-pnet.NET1.if.eth0         on lo, for an interface that did not exist
//	smc-pnet.NET1.port1.mlx5_0    on lo, for a device
const altPrefix = "smc-pnet."

// altName encodes an entry of one part. If own, it is for the interface to carry.
func altName(e Entry, own bool) string {
	switch {
	case own:
		return altPrefix + e.ID + ".self." + rand.Text()[:8]
	case e.Interface != "":
		return altPrefix + e.ID + ".if." + e.Interface
	}
	return fmt.Sprintf("%s%s.port%d.%s", altPrefix, e.ID, e.Port, e.Device)
}

// parseAltName decodes a name that the interface called carrier has.
func parseAltName(name, carrier string) (Entry, bool) {
	rest, ours := strings.CutPrefix(name, altPrefix)
	fields := strings.SplitN(rest, ".", 3)
	if !ours || len(fields) != 3 {
		return Entry{}, false
	}
	e := Entry{ID: fields[0]}
	switch fields[1] {
	case "self":
		e.Interface = carrier
	case "if":
		e.Interface = fields[2]
	case "port1":
		e.Device, e.Port = fields[2], 1
	case "port2":
		e.Device, e.Port = fields[2], 2
	}
	e, err := e.Check()
	return e, err == nil
}
