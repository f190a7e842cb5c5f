package ibverbs

import (
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/smcnet/smcnet/rdma"
)

// Ports lists the GIDs of the RoCE ports, up or down, whose network devices are
// in this network namespace. They are sorted by card, port and GID index. A
// machine without RDMA has none, which is no error.
func Ports() ([]PortInfo, error) {
	return readPorts(os.DirFS("/sys/class/infiniband"), lookUpInterface)
}

// A netDevice is a network interface with its addresses.
type netDevice struct {
	net.Interface
	addrs []netip.Addr
}

func lookUpInterface(name string) (netDevice, bool) {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return netDevice{}, false
	}
	addrs, err := ifi.Addrs()
	d := netDevice{Interface: *ifi}
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			d.addrs = append(d.addrs, prefix.Addr())
		}
	}
	return d, err == nil
}

// owns reports whether gid is one of the device's addresses, or the default GID
// that every port makes from its MAC.
func (d netDevice) owns(gid rdma.GID) bool {
	m := d.HardwareAddr
	if len(m) != len(rdma.MAC{}) {
		return false
	}
	fromMAC := rdma.GID{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}
	return gid == fromMAC || slices.Contains(d.addrs, gid.Addr())
}

func readPorts(sysfs fs.FS, lookUp func(string) (netDevice, bool)) ([]PortInfo, error) {
	cards, err := fs.ReadDir(sysfs, ".")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// An attribute of an empty table entry, or of a card that has just been
	// removed, cannot be read. Either is simply left out.
	read := func(elem ...string) string {
		text, _ := fs.ReadFile(sysfs, path.Join(elem...))
		return strings.TrimSpace(string(text))
	}
	var ports []PortInfo
	for _, card := range cards {
		if read(card.Name(), "node_type") != "1: CA" {
			continue // iWARP is on Ethernet too
		}
		for _, number := range numberedEntries(sysfs, path.Join(card.Name(), "ports")) {
			dir := path.Join(card.Name(), "ports", strconv.Itoa(number))
			if read(dir, "link_layer") != "Ethernet" {
				continue
			}
			up := read(dir, "state") == "4: ACTIVE"
			for _, index := range numberedEntries(sysfs, path.Join(dir, "gids")) {
				entry := strconv.Itoa(index)
				kind, ok := gidTypes[read(dir, "gid_attrs/types", entry)]
				if !ok {
					continue
				}
				addr, err := netip.ParseAddr(read(dir, "gids", entry))
				dev, ok := lookUp(read(dir, "gid_attrs/ndevs", entry))
				// Sysfs also names devices of other namespaces, where names repeat.
				if err != nil || !ok || !dev.owns(addr.As16()) {
					continue
				}
				ports = append(ports, PortInfo{
					Port: rdma.Port{
						Device: card.Name(), Number: uint8(number), Ifindex: dev.Index,
						GID: addr.As16(), MAC: rdma.MAC(dev.HardwareAddr), MTU: rdma.MTUFor(dev.MTU), Up: up,
					},
					Interface: dev.Name, GIDIndex: index, GIDType: kind,
				})
			}
		}
	}
	return ports, nil
}

var gidTypes = map[string]GIDType{"IB/RoCE v1": RoCEv1, "RoCE v2": RoCEv2}

func numberedEntries(sysfs fs.FS, dir string) []int {
	entries, _ := fs.ReadDir(sysfs, dir)
	var numbers []int
	for _, e := range entries {
		if n, err := strconv.Atoi(e.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}
