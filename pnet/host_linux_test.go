package pnet

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
)

func TestBaseDevices(t *testing.T) {
	attrs := func(index int, name string, parent, master int) netlink.LinkAttrs {
		return netlink.LinkAttrs{Index: index, Name: name, ParentIndex: parent, MasterIndex: master, NetNsID: -1}
	}
	foreign := attrs(9, "foreign", 2, 0)
	foreign.NetNsID = 0
	eth3 := attrs(8, "eth3", 0, 0)
	eth3.AltNames = []string{"enp0s3"}
	h := newHost([]netlink.Link{
		&netlink.Device{LinkAttrs: attrs(3, "eth1", 0, 4)},
		&netlink.Device{LinkAttrs: attrs(2, "eth0", 0, 4)},
		&netlink.Bond{LinkAttrs: attrs(4, "bond0", 0, 0)},
		&netlink.Vlan{LinkAttrs: attrs(5, "outer", 4, 0), VlanId: 300},
		&netlink.Vlan{LinkAttrs: attrs(6, "inner", 5, 0), VlanId: 7},
		&netlink.Veth{LinkAttrs: attrs(7, "veth0", 2, 0)},
		&netlink.Device{LinkAttrs: eth3},
		&netlink.Macvlan{LinkAttrs: foreign},
		&netlink.Vlan{LinkAttrs: attrs(10, "tagged", 7, 0), VlanId: 9},
		&netlink.Macvlan{LinkAttrs: attrs(11, "loop", 11, 11)},
	}, nil, []Entry{
		{ID: "BASE", Interface: "eth0"}, {ID: "LOSES", Interface: "eth0"}, {ID: "UPPER", Interface: "outer"},
		{ID: "UPPER", Interface: "tagged"}, {ID: "TABLE", Interface: "eth3"}, {ID: "CARD", Device: "mlx5_0", Port: 2},
	}, map[string]string{"enp0s3": "EXTRA", "inner": "EXTRA"})

	type result struct {
		id   string
		vlan int
	}
	got := make(map[string]result)
	for _, in := range h.Interfaces {
		got[in.Name] = result{in.ID, in.VLAN}
	}
	require.Equal(t, map[string]result{
		"eth0": {"BASE", 0}, "eth1": {"", 0}, "bond0": {"BASE", 0},
		"outer": {"BASE", 300}, "inner": {"EXTRA", 7},
		"veth0": {"", 0}, "tagged": {"UPPER", 9},
		"eth3": {"EXTRA", 0}, "foreign": {"", 0}, "loop": {"", 0},
	}, got)
	require.Equal(t, []string{"CARD", "", "CARD"}, []string{h.DeviceID("mlx5_0", 2), h.DeviceID("mlx5_0", 1), h.DeviceID("mlx5_0", 0)})
}

func kernelMessage() []byte {
	return slices.Concat([]byte{commandGet, familyVersion, 0, 0},
		nl.NewRtAttr(attrID, nl.ZeroTerminated("NET1")).Serialize(),
		nl.NewRtAttr(attrInterface, nl.ZeroTerminated("eth0")).Serialize(),
		nl.NewRtAttr(attrDevice, nl.ZeroTerminated("n/a")).Serialize(),
		nl.NewRtAttr(attrPort, []byte{255}).Serialize())
}

func TestKernelEntry(t *testing.T) {
	message := kernelMessage()
	e, err := parseKernelEntry(message)
	require.NoError(t, err)
	require.Equal(t, Entry{ID: "NET1", Interface: "eth0"}, e)
	for n := range message {
		if e, err := parseKernelEntry(message[:n:n]); err == nil {
			require.Contains(t, []Entry{{}, {ID: "NET1"}, {ID: "NET1", Interface: "eth0"}}, e)
		}
	}
}

func FuzzKernelEntry(f *testing.F) {
	f.Add(kernelMessage())
	f.Fuzz(func(t *testing.T, message []byte) {
		e, _ := parseKernelEntry(message)
		require.NotEqual(t, noName, e.Device)
	})
}
