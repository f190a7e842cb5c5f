package pnet

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A table is both stores, as read at one moment.
type table struct {
	kernel        kernelTable
	kernelEntries []Entry
	links         []netlink.Link
	names         []storedName
}

// A storedName is an entry that is kept as an alternative name of a link.
type storedName struct {
	Entry
	link netlink.Link
	name string
}

func readTable() (t table, err error) {
	if t.kernel, err = findKernelTable(); err != nil {
		return t, fmt.Errorf("listing netlink families: %w", err)
	}
	if t.kernelEntries, err = t.kernel.entries(); err != nil {
		return t, err
	}
	if t.links, err = dump(netlink.LinkList); err != nil {
		return t, fmt.Errorf("listing interfaces: %w", err)
	}
	for _, link := range t.links {
		for _, name := range link.Attrs().AltNames {
			if e, ok := parseAltName(name, link.Attrs().Name); ok {
				t.names = append(t.names, storedName{e, link, name})
			}
		}
	}
	return t, nil
}

// entries lists the kernel's entries first, so that they win.
func (t table) entries() []Entry {
	entries := slices.Clone(t.kernelEntries)
	for _, n := range t.names {
		entries = append(entries, n.Entry)
	}
	return entries
}

func (t table) link(match func(*netlink.LinkAttrs) bool) netlink.Link {
	for _, link := range t.links {
		if match(link.Attrs()) {
			return link
		}
	}
	return nil
}

func (t table) loopback() netlink.Link {
	return t.link(func(a *netlink.LinkAttrs) bool { return a.Flags&net.FlagLoopback != 0 })
}

// List returns the table, sorted by PNET-ID. It needs no privilege.
func List() ([]Entry, error) {
	t, err := readTable()
	entries := t.entries()
	slices.SortFunc(entries, compareEntries)
	return slices.Compact(entries), err
}

// Add enters e. An interface or a device can have one PNET-ID: another gives
// [ErrExists], and the same again changes nothing. It needs CAP_NET_ADMIN.
func Add(e Entry) error {
	e, err := e.Check()
	if err != nil {
		return err
	}
	t, err := readTable()
	if err != nil {
		return err
	}
	own := t.link(func(a *netlink.LinkAttrs) bool {
		return a.Name == e.Interface || slices.Contains(a.AltNames, e.Interface)
	})
	if own != nil {
		e.Interface = own.Attrs().Name
	}
	for _, old := range t.entries() {
		for _, part := range e.parts() {
			if old.Interface == part.Interface && old.Device == part.Device && old != part {
				return fmt.Errorf("%q %w, %s: delete that first", cmp.Or(old.Interface, old.Device), ErrExists, old.ID)
			}
		}
	}
	for _, part := range e.parts() {
		if err := t.add(part, own); err != nil {
			return explain(err)
		}
	}
	return nil
}

// add stores one part. Its interface is own, if that exists.
func (t table) add(e Entry, own netlink.Link) error {
	switch {
	case slices.Contains(t.kernelEntries, e):
		return nil
	case t.kernel != 0:
		defer t.announce()
		return t.addToKernel(e)
	case slices.Contains(t.entries(), e):
		return nil
	case e.Interface != "" && own != nil:
		return netlink.LinkAddAltName(own, altName(e, true))
	}
	return netlink.LinkAddAltName(t.loopback(), altName(e, false))
}

func (t table) addToKernel(e Entry) error {
	err := t.kernel.change(commandAdd, e)
	switch {
	case !errors.Is(err, unix.EEXIST): // which stands for "nothing was added"
		return err
	case e.Device != "":
		return fmt.Errorf("%q %w from firmware, or this is not the initial network namespace", e.Device, ErrExists)
	}
	return fmt.Errorf("%q %w from firmware", e.Interface, ErrExists)
}

// Delete removes all entries with a PNET-ID, or returns [ErrNotFound].
func Delete(id string) error {
	id, err := ParseID(id)
	if err != nil {
		return err
	}
	t, err := readTable()
	if err != nil {
		return err
	}
	match := func(e Entry) bool { return e.ID == id }
	if !slices.ContainsFunc(t.entries(), match) {
		return fmt.Errorf("%s %w", id, ErrNotFound)
	}
	return explain(t.remove(match, commandDelete, Entry{ID: id}))
}

// Flush empties the table.
func Flush() error {
	t, err := readTable()
	if err != nil {
		return err
	}
	return explain(t.remove(func(Entry) bool { return true }, commandFlush, Entry{}))
}

// remove drops the entries that match, those of the kernel by the command given.
func (t table) remove(match func(Entry) bool, command uint8, argument Entry) error {
	if slices.ContainsFunc(t.kernelEntries, match) {
		if err := t.kernel.change(command, argument); err != nil {
			return err
		}
		t.announce()
	}
	for _, n := range t.names {
		if match(n.Entry) {
			if err := netlink.LinkDelAltName(n.link, n.name); err != nil {
				return err
			}
		}
	}
	return nil
}

// announce causes a link event, since the kernel's table has no events of its
// own. If it fails, watchers still see the change when they next poll.
func (t table) announce() {
	const name = altPrefix + "changed"
	_ = netlink.LinkAddAltName(t.loopback(), name)
	_ = netlink.LinkDelAltName(t.loopback(), name)
}

func explain(err error) error {
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%w: changing the table needs root or CAP_NET_ADMIN; without them, set SMC_PNET=interface=PNETID for the program", err)
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w: the table needs the smc module or Linux 5.5; without them, set SMC_PNET=interface=PNETID for the program", err)
	}
	return err
}
