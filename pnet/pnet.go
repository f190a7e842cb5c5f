// Package pnet keeps PNET-IDs, which name the physical networks that SMC may use,
// and finds the one that a connection travels on. It needs Linux.
//
// The table belongs to the process's network namespace. It is the kernel's own
// (generic netlink family SMC_PNETID) where the smc module is loaded, and is
// otherwise kept in alternative interface names. Both are always read, so that
// loading the module hides no entry.
package pnet

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// An Entry gives a PNET-ID to an interface, a device, or both. The table stores
// the two apart. Neither has to exist yet.
type Entry struct {
	ID        string `json:"pnet_id"`
	Interface string `json:"interface,omitempty"`
	Device    string `json:"device,omitempty"` // a RoCE or ISM device
	Port      uint8  `json:"port,omitempty"`   // of a RoCE device: 1 or 2; Add takes 0 as 1
}

// Errors of changes to the table.
var (
	ErrExists   = errors.New("already has a PNET-ID")
	ErrNotFound = errors.New("is not in the table")
)

// Check returns the entry as the table would hold it, or says what is wrong.
func (e Entry) Check() (_ Entry, err error) {
	if e.ID, err = ParseID(e.ID); err != nil {
		return e, err
	}
	e.Interface, e.Device = strings.TrimSpace(e.Interface), strings.TrimSpace(e.Device)
	switch {
	case e.Interface == "" && e.Device == "":
		return e, errors.New("a PNET-ID needs an interface or a device")
	case e.Port > 2:
		return e, fmt.Errorf("port %d is neither 1 nor 2", e.Port)
	case e.Port != 0 && e.Device == "":
		return e, errors.New("a port needs a device")
	case len(e.Device) > maxDeviceName || strings.ContainsAny(e.Device, notInNames):
		return e, fmt.Errorf("%.40q is not a device name: it has up to %d bytes, and no blank or slash", e.Device, maxDeviceName)
	case e.Device != "":
		e.Port = cmp.Or(e.Port, 1)
	}
	if e.Interface != "" {
		err = checkInterfaceName(e.Interface)
	}
	return e, err
}

// parts splits an entry into those that the table stores.
func (e Entry) parts() (parts []Entry) {
	if e.Interface != "" {
		parts = append(parts, Entry{ID: e.ID, Interface: e.Interface})
	}
	if e.Device != "" {
		parts = append(parts, Entry{ID: e.ID, Device: e.Device, Port: e.Port})
	}
	return parts
}

func compareEntries(a, b Entry) int {
	return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.Device, b.Device), cmp.Compare(a.Interface, b.Interface))
}
