//go:build interop

package interop

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

// patience only turns a hang into a failure.
const patience = 30 * time.Second

// An end is a program that has the command line of smc-peer, on some machine.
type end struct {
	name    string
	machine lab.Guest
	program string
	options string
	ipv6    bool // when it serves
}

var (
	kernel   = end{name: "kernel", machine: lab.Guest1, program: "smc-peer"}
	software = ours("software", lab.Host, lab.HostInterface+"=LAB")
)

func ours(name string, machine lab.Guest, pnet string) end {
	self, _ := os.Executable()
	return end{name: name, machine: machine, program: fmt.Sprintf(
		"env SMC_TCP_OPTION=1 SMC_UEID=%s SMC_PNET=%s %s peer", lab.UEID, pnet, lab.Quote(self))}
}

// with returns one of our ends with a variable changed.
func (e end) with(setting string) end {
	e.program = strings.Replace(e.program, " '", " "+setting+" '", 1)
	return e
}

// byDiscovery returns one of our ends that takes its peer for its own kind.
func (e end) byDiscovery() end {
	e.options = " -k"
	return e.with("SMC_TCP_OPTION=0")
}

func (e end) overIPv6() end {
	e.ipv6 = true
	return e
}

var lastPort = 7608

// newPort keeps a test clear of what an earlier one has left in TIME_WAIT.
func newPort() int {
	lastPort++
	return lastPort
}

func (e end) start(t *testing.T, format string, args ...any) *lab.Job {
	t.Helper()
	return e.machine.Start(t, fmt.Sprintf("exec timeout --foreground %.0f %s ", 4*patience.Seconds(), e.program)+fmt.Sprintf(format, args...)+e.options)
}

// serve starts a server, and returns it with the arguments that dial it.
func (e end) serve(t *testing.T, role string) (job *lab.Job, address string) {
	t.Helper()
	addr, port := e.machine.IPv4(0), newPort()
	if e.ipv6 {
		addr, role = e.machine.IPv6(0), role+" -l ::"
	}
	job = e.start(t, "serve %d %s", port, role)
	job.Await(t, "listening")
	return job, fmt.Sprint(addr, " ", port)
}

// A pair is two ends, of which the first is the one under test.
type pair struct {
	near, far end
	nearDials bool
}

// bothWays runs body with near as the client and as the server, and checks each
// time that the kernel is left clean.
func bothWays(t *testing.T, near, far end, body func(t *testing.T, p pair)) {
	for _, role := range []string{"client", "server"} {
		t.Run(role, func(t *testing.T) {
			body(t, pair{near, far, role == "client"})
			if far.program == kernel.program {
				requireCleanKernel(t)
			}
		})
	}
}

// start starts both ends, each with its role and options.
func (p pair) start(t *testing.T, nearRole, farRole string) (near, far *lab.Job) {
	t.Helper()
	if !p.nearDials {
		far, near = pair{p.far, p.near, true}.start(t, farRole, nearRole)
		return near, far
	}
	far, address := p.far.serve(t, farRole)
	return p.near.start(t, "dial %s %s", address, nearRole), far
}

// talk runs both ends, which must succeed, and returns their outputs.
func (p pair) talk(t *testing.T, nearRole, farRole string) (near, far string) {
	t.Helper()
	nearJob, farJob := p.start(t, nearRole, farRole)
	return nearJob.Wait(t), farJob.Wait(t)
}

// requireSMCR checks that an end had so many connections, all SMC-R, and that
// each received so many bytes. The end itself has checked their content.
func requireSMCR(t *testing.T, output string, conns, received int) {
	t.Helper()
	require.Equal(t, conns, strings.Count(output, " mode=SMC-R "), output)
	require.Equal(t, conns, strings.Count(output, fmt.Sprintf(" received=%d ", received)), output)
}

// echo has near send n bytes on each connection, half close, and read them back.
func (p pair) echo(t *testing.T, conns, n int) (near string) {
	t.Helper()
	near, far := p.talk(t, fmt.Sprintf("check -c %d -n %d", conns, n), fmt.Sprintf("echo -c %d", conns))
	requireSMCR(t, near, conns, n)
	requireSMCR(t, far, conns, n)
	return near
}

// awaitKernel waits until a shell condition holds in the kernel's guest.
func awaitKernel(t *testing.T, condition string) {
	t.Helper()
	lab.Guest1.Run(t, fmt.Sprintf(`until %s; do
		((SECONDS < 20)) || { smc-peer links; echo "users of smc: $(</sys/module/smc/refcnt)"; exit 1; }
		sleep 0.1
	done`, condition))
}

// requireCleanKernel checks that no link group and no socket is left. A closed
// socket that hangs is in no list, but still holds the module, as smc_diag does.
func requireCleanKernel(t *testing.T) {
	t.Helper()
	awaitKernel(t, `[[ $(</sys/module/smc/refcnt) == 1 && -z $(smc-peer links) ]]`)
}

// change runs a command on a machine, and another when the test ends.
func change(t *testing.T, machine lab.Guest, do, undo string) {
	t.Helper()
	t.Cleanup(func() { machine.Run(t, undo) })
	machine.Run(t, "set -e; "+do)
}
