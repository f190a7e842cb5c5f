//go:build interop

package lab

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A Guest is one of the lab's virtual machines.
type Guest int

// The guests. Guest2 exists if [Options.Guests] is 2. Host is no guest, but has
// addresses and runs commands as they do.
const (
	Host   Guest = 0
	Guest1 Guest = 1
	Guest2 Guest = 2
)

// HostInterface is the host's network device in the lab. A guest's are eth0
// and eth1, under the RDMA devices rxe0 and rxe1.
const HostInterface = "lab0"

// HostIPv4 returns the host's first (card 0) or second (card 1) IPv4 address.
func HostIPv4(card int) netip.Addr { return Host.IPv4(card) }

// HostIPv6 is [HostIPv4] for IPv6.
func HostIPv6(card int) netip.Addr { return Host.IPv6(card) }

// IPv4 returns the address of the guest's card 0 or 1.
func (g Guest) IPv4(card int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("192.0.2.%d", int(g)*10+card+1))
}

// IPv6 is [Guest.IPv4] for IPv6.
func (g Guest) IPv6(card int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", int(g)*10+card+1))
}

// InGuest reports whether this process runs in a guest.
func InGuest() bool { return os.Getenv("LAB_GUEST") != "" }

// Run runs a shell command in the guest and returns its output, standard error
// included. The test fails unless the command succeeds.
func (g Guest) Run(tb testing.TB, command string) string {
	tb.Helper()
	j := g.Start(tb, command)
	out := j.Wait(tb)
	j.trivial = true
	return out
}

// Do calls body in the guest, by running t again there. What the test does
// before Do happens on both sides.
func (g Guest) Do(t *testing.T, body func(t *testing.T)) {
	t.Helper()
	if InGuest() {
		body(t)
		return
	}
	out, err := g.Start(t, TestCommand(t)).Result()
	judge(t, out, err)
}

// A Job is a shell command that runs in a guest.
type Job struct {
	guest   Guest
	command string
	dir     string // holds the files "output" and "pid"
	trivial bool   // it is not worth logging if the test fails

	done chan struct{}
	err  error // set before done is closed
}

// Start starts a shell command in the guest. If it still runs when the test
// ends, it is killed together with its children.
func (g Guest) Start(tb testing.TB, command string) *Job {
	tb.Helper()
	j, err := g.start(command)
	if err != nil {
		tb.Fatalf("guest %d: %s: %v", g, command, err)
	}
	tb.Cleanup(func() {
		j.Signal(tb, syscall.SIGKILL)
		<-j.done
		if tb.Failed() && !j.trivial {
			tb.Logf("guest %d: %s\n%s", g, command, j.Output())
		}
	})
	return j
}

func (g Guest) start(command string) (*Job, error) {
	dir, err := os.MkdirTemp(Dir(), "job-")
	if err != nil {
		return nil, err
	}
	output, err := os.Create(filepath.Join(dir, "output"))
	if err != nil {
		return nil, err
	}
	defer output.Close()

	j := &Job{guest: g, command: command, dir: dir, done: make(chan struct{})}
	cmd := g.shell(fmt.Sprintf("echo $$ >%s; exec 2>&1\n%s", j.pidFile(), command))
	cmd.Stdout, cmd.Stderr = output, output
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		j.err = cmd.Wait()
		close(j.done)
	}()
	return j, nil
}

func (g Guest) shell(command string) *exec.Cmd {
	if g == Host {
		cmd := exec.Command("bash", "-c", command)
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		return cmd
	}
	return exec.Command("lab-guest", strconv.Itoa(int(g)), command)
}

func (j *Job) pidFile() string { return Quote(filepath.Join(j.dir, "pid")) }

func (j *Job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

// Output returns what the job has printed so far.
func (j *Job) Output() string {
	out, err := os.ReadFile(filepath.Join(j.dir, "output"))
	if err != nil {
		return err.Error()
	}
	return string(out)
}

// Await waits until the job has printed text, and returns its output so far.
// The test fails if the job ends first, or after a minute.
func (j *Job) Await(tb testing.TB, text string) string {
	tb.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		over := j.ended() || time.Now().After(deadline)
		if out := j.Output(); strings.Contains(out, text) {
			return out
		}
		if over {
			tb.Fatalf("guest %d: %s: did not print %q", j.guest, j.command, text)
		}
	}
}

// Result waits for the job to end. A status other than 0 is an [exec.ExitError].
func (j *Job) Result() (output string, err error) {
	<-j.done
	return j.Output(), j.err
}

// Wait is [Job.Result] for a job that must succeed.
func (j *Job) Wait(tb testing.TB) string {
	tb.Helper()
	out, err := j.Result()
	if err != nil {
		tb.Fatalf("guest %d: %s: %v", j.guest, j.command, err)
	}
	return out
}

// Signal sends sig to the job and its children, unless the job has ended.
func (j *Job) Signal(tb testing.TB, sig syscall.Signal) {
	tb.Helper()
	if j.ended() {
		return
	}
	// The job may not have begun yet, or may end just now.
	script := fmt.Sprintf("until [ -s %[1]s ]; do sleep 0.05; done; kill -%[2]d -- -$(<%[1]s) || true", j.pidFile(), sig)
	if out, err := j.guest.shell(script).CombinedOutput(); err != nil {
		tb.Fatalf("guest %d: %s: %v\n%s", j.guest, script, err, out)
	}
}
