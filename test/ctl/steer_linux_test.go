package ctl

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/status"
)

func TestEIDsOfARunningProcess(t *testing.T) {
	t.Parallel()
	p := newPair(t, []string{"SMC_UEID=ONE"}, []string{"SMC_UEID=TWO"})
	p.connect(status.TCP)
	server := about(t, p.server)

	assert.Contains(t, server.run("smcctl ueid add one"), "TWO,ONE")
	assert.Equal(t, "ONE\nTWO\n", p.both().run("smcr ueid show"))
	p.connect(status.SMCD)
	assert.Empty(t, server.run("smcd ueid del ONE"))
	p.connect(status.TCP)
	assert.Contains(t, server.fail(exitFailure, "smcctl ueid del ONE"), "no process has the EID ONE")

	assert.Regexp(t, `^\S+ \[disabled\]\n$`, server.run("smcd seid"))
	p.both().run("smcd seid enable")
	p.connect(status.SMCD)

	for _, eid := range strings.Fields("A B C D E F G") {
		server.run("smcctl ueid add " + eid)
	}
	assert.Contains(t, server.fail(exitFailure, "smcctl ueid add H"), "already has the 8 EIDs")
	server.run("smcctl ueid flush")
	assert.Equal(t, "SMCNET\n", server.run("smcd ueid"))
}

func TestTheTestLinkTimeout(t *testing.T) {
	t.Parallel()
	p := pairIn(t, status.SMCR)
	p.connect(status.SMCR)
	server := about(t, p.server)
	assert.Equal(t, "2s", fields(server.run("smcctl link timeout"))[1][2])
	assert.Equal(t, "500ms", fields(server.run("smcctl link timeout 0.5"))[1][2])
	assert.Contains(t, server.fail(exitFailure, "smcctl link timeout 2h"), "must be from 10ms to 1m0s")
	assert.Equal(t, "500ms", fields(server.run("smcctl link timeout"))[1][2])
	assert.Equal(t, "2s", fields(about(t, p.client).run("smcctl link timeout"))[1][2])

	assert.Equal(t, []string{"00000100", "lo", "none", "No", "127.0.0.1"}, fields(server.run("smcctl link"))[1][2:])
	assert.Contains(t, p.both().fail(exitUsage, "smcctl link migrate 100 lo"), "choose with --pid")
	assert.Contains(t, server.fail(exitFailure, "smcctl link migrate 100 eth9"), `no working link on "eth9"`)
	assert.Contains(t, server.fail(exitFailure, "smcctl link migrate 200 lo"), "no SMC-R link group 00000200")
}

func TestSmcdAndSmcr(t *testing.T) {
	t.Parallel()
	d, r := pairIn(t, status.SMCD, "SMC_UEID=LAB"), pairIn(t, status.SMCR)
	d.connect(status.SMCD)
	llc := about(t, r.server).trace("-k llc")
	r.connect(status.SMCR)
	llc.await("ADD LINK response .* rejected")
	eventually(t, "the second link has been given up", func() bool {
		return query[[]status.Device](about(t, r.server), "smcctl device -m smcr")[0].Links == 1 &&
			len(query[[]status.LinkGroup](about(t, r.server), "smcctl linkgroup")[0].Links) == 1
	})
	host, err := os.Hostname()
	require.NoError(t, err)
	host = host[:min(len(host), 32)]
	o := about(t, d.server, r.server)
	const links = "LG-ID LG-Role LG-Type Net-Dev Link-State #Conns"
	for line, want := range map[string]string{
		"smcd linkgroup":                 "LG-ID VLAN #Conns PNET-ID\n00000001 0 1\n",
		"smcr l show all":                "LG-ID LG-Role LG-Type VLAN #Conns PNET-ID\n00000100 SERV SINGLE 0 1 TEST\n",
		"smcr linkgroup 200":             "LG-ID LG-Role LG-Type VLAN #Conns PNET-ID\n",
		"smcr linkgroup link-show":       links + "\n00000100 SERV SINGLE lo LINK_ACTIVE 1\n",
		"smcr l link-show netdev eth0":   links + "\n",
		"smcr -d l link ibdev soft-lo":   links + " Link-UID Peer-UID IB-Dev IB-P\n00000100 SERV SINGLE lo LINK_ACTIVE 1 00000101 00000101 soft-lo 1\n",
		"smcd device all":                "FID Type PCI-ID PCHID InUse #LGs PNET-ID\n0000 ISM n/a ff53 Yes 1\n",
		"smcr dev":                       "Net-Dev IB-Dev IB-P IB-State Type Crit #Links PNET-ID\nlo soft-lo 1 ACTIVE Software Yes 1 *TEST\n",
		"smcr -d device show netdev nil": "Net-Dev IB-Dev IB-P IB-State Type Crit FID PCI-ID PCHID #Links PNET-ID\n",
		"smcd -d linkgroup 1": "LG-ID : 00000001\nVLAN : 0\nPNET-ID :\nVersion : 2\nPeer-Rel : 1\nPeer-Host: " + host +
			"\nPeer-OS : LINUX\nEID : LAB\n#Conns : 1\nSndbuf : 0 B\nDMB : 262144 B\n",
	} {
		assert.Equal(t, want, joined(fields(o.run(line))), line)
	}
	assert.Regexp(t, `^Kernel Capabilities\nSMC Version: +2.1\n(?s:.*)\nHardware Capabilities\n(?s:.*)RoCE: +v1 v2\n$`, o.run("smcr info"))

	groups := query[[]status.LinkGroup](o, "smcctl linkgroup -m smc-r")
	require.Len(t, groups, 1)
	assert.Equal(t, status.Peer{HostName: host, OS: "Linux", Release: 1, EID: "SMCNET", Direct: true}, groups[0].Peer)
	assert.Equal(t, "lo", query[[]status.Device](o, "smcctl device netdev lo")[0].Interface)
	assert.Regexp(t, `exe +\d+ +\d+ +SMC-D,SMC-R +off +256K +256K +\S+ +LAB\n`, o.run("smcctl info"))
}
