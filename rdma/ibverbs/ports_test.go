package ibverbs

import (
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/rdma"
)

func TestReadPorts(t *testing.T) {
	sysfs := fstest.MapFS{}
	write := func(name, text string) { sysfs[name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	port := func(card, nodeType, linkLayer, state string) func(index, gid, kind, device string) {
		dir := card + "/ports/1/"
		write(card+"/node_type", nodeType)
		write(dir+"link_layer", linkLayer)
		write(dir+"state", state)
		write(dir+"gids/200", "0000:0000:0000:0000:0000:0000:0000:0000")
		return func(index, gid, kind, device string) {
			write(dir+"gids/"+index, gid)
			write(dir+"gid_attrs/types/"+index, kind)
			write(dir+"gid_attrs/ndevs/"+index, device)
		}
	}
	const linkLocal, ipv4 = "fe80:0000:0000:0000:0000:00ff:fe00:0011", "0000:0000:0000:0000:0000:ffff:c000:020b"
	gid := port("mlx5_0", "1: CA", "Ethernet", "4: ACTIVE")
	gid("10", ipv4, "RoCE v2", "eth0")
	gid("2", linkLocal, "IB/RoCE v1", "eth0")
	gid("3", "0000:0000:0000:0000:0000:ffff:c000:0263", "RoCE v2", "eth0") // another namespace's eth0
	gid("4", ipv4, "RoCE v2", "eth9")
	gid("5", "nonsense", "RoCE v2", "eth0")
	port("mlx5_1", "1: CA", "Ethernet", "1: DOWN")("0", ipv4, "RoCE v2", "eth0")
	port("ib0", "1: CA", "InfiniBand", "4: ACTIVE")("0", linkLocal, "IB/RoCE v1", "eth0")
	port("siw0", "4: RNIC", "Ethernet", "4: ACTIVE")("0", linkLocal, "IB/RoCE v1", "eth0")

	mac := rdma.MAC{2, 5: 0x11}
	ports, err := readPorts(sysfs, func(name string) (netDevice, bool) {
		eth0 := net.Interface{Index: 7, MTU: 9000, Name: "eth0", HardwareAddr: mac[:]}
		return netDevice{eth0, []netip.Addr{netip.MustParseAddr("192.0.2.11")}}, name == "eth0"
	})
	require.NoError(t, err)
	want := func(card string, up bool, addr string, index int, kind GIDType) PortInfo {
		gid := rdma.GIDFromAddr(netip.MustParseAddr(addr))
		return PortInfo{rdma.Port{Device: card, Number: 1, Ifindex: 7, GID: gid, MAC: mac, MTU: rdma.MTU4096, Up: up}, "eth0", index, kind}
	}
	require.Equal(t, []PortInfo{
		want("mlx5_0", true, "fe80::ff:fe00:11", 2, RoCEv1),
		want("mlx5_0", true, "192.0.2.11", 10, RoCEv2),
		want("mlx5_1", false, "192.0.2.11", 0, RoCEv2),
	}, ports)
}

func TestNoRDMA(t *testing.T) {
	ports, err := readPorts(os.DirFS(t.TempDir()+"/infiniband"), lookUpInterface)
	require.NoError(t, err)
	require.Empty(t, ports)
}

func TestOpenNamesTheCard(t *testing.T) {
	_, err := Open(PortInfo{Port: rdma.Port{Device: "absent0"}})
	require.ErrorContains(t, err, "absent0")
	require.Equal(t, !Built, errors.Is(err, ErrNotBuilt))
}

func TestRetryPlan(t *testing.T) {
	for timeout := 5 * time.Millisecond; timeout < time.Hour; timeout += timeout / 7 {
		code, retries := retryPlan(timeout)
		require.Less(t, retries, uint8(7), "rxe would never give up")
		require.GreaterOrEqual(t, retries, uint8(3))
		total := 4096 * time.Nanosecond << code * time.Duration(retries+1)
		require.GreaterOrEqual(t, total, timeout)
		require.Less(t, total, timeout*3/2)
	}
	code, retries := retryPlan(math.MaxInt64)
	require.Equal(t, [2]uint8{31, 6}, [2]uint8{code, retries})
}
