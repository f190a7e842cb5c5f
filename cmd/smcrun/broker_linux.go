package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/smcnet/smcnet/clc"
	"github.com/smcnet/smcnet/internal/broker"
	"github.com/smcnet/smcnet/internal/negotiate"
	"github.com/smcnet/smcnet/internal/promote"
	"github.com/smcnet/smcnet/internal/promote/layout"
	"github.com/smcnet/smcnet/rmb"
	"github.com/smcnet/smcnet/smc"
)

// smcrun starts itself twice more, under these names, so that the broker is no
// child of the command: a program that waits for any child must not meet it.
const (
	starterName = "smcrun-starter"
	brokerName  = "smcrun-broker"

	secretVariable = "SMCRUN_SECRET"
	listenerFD     = 3
	commandFD      = 4 // a pidfd
)

// startBroker returns the address that the shim needs. The socket listens before
// the broker runs, so the command need not wait for it.
func startBroker(config smc.Config) (string, error) {
	name, secret := "smcnet-broker-"+rand.Text(), (rand.Text() + rand.Text())[:layout.SecretLen]
	l, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: "@" + name})
	if err != nil {
		return "", err
	}
	defer l.Close()
	listener, err := l.File()
	if err != nil {
		return "", err
	}
	defer listener.Close()
	pidfd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return "", os.NewSyscallError("pidfd_open", err)
	}
	command := os.NewFile(uintptr(pidfd), "command")
	defer command.Close()

	cmd := again(starterName, config.Debug, listener, command)
	cmd.Env = append(os.Environ(), secretVariable+"="+secret, "LD_PRELOAD=")
	if config.Dir != "" {
		dir, err := filepath.Abs(config.Dir)
		if err != nil {
			return "", err
		}
		cmd.Env = append(cmd.Env, "SMC_DIR="+dir)
	}
	// If SIGCHLD is ignored there is no status to wait for.
	if err := cmd.Run(); err != nil && !errors.Is(err, unix.ECHILD) {
		return "", err
	}
	return fmt.Sprintf("%d:%s:%s", os.Geteuid(), secret, name), nil
}

func again(name string, debug bool, files ...*os.File) *exec.Cmd {
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{name}, Dir: "/", ExtraFiles: files,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if debug {
		cmd.Stderr = os.Stderr
	}
	return cmd
}

// runAsBroker reports whether this process was the starter or the broker.
func runAsBroker() bool {
	if len(os.Args) != 1 || os.Args[0] != starterName && os.Args[0] != brokerName {
		return false
	}
	listener, command := os.NewFile(listenerFD, "listener"), os.NewFile(commandFD, "command")
	config, err := smc.ConfigFromEnv()
	if err == nil && os.Args[0] == starterName {
		closeOnExecFrom(commandFD + 1)
		err = again(brokerName, config.Debug, listener, command).Start()
	} else if err == nil {
		err = serve(config, listener, command)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "smcrun: the broker failed:", err)
		os.Exit(exitFailure)
	}
	return true
}

// closeOnExecFrom keeps the broker from holding open what the command inherits.
func closeOnExecFrom(first int) {
	if unix.CloseRange(uint(first), math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) == nil {
		return
	}
	entries, _ := os.ReadDir("/proc/self/fd") // before Linux 5.11
	for _, e := range entries {
		var fd int
		if _, err := fmt.Sscan(e.Name(), &fd); err == nil && fd >= first {
			unix.CloseOnExec(fd)
		}
	}
}

func serve(config smc.Config, listener, command *os.File) error {
	_ = os.WriteFile("/proc/self/comm", []byte(brokerName), 0) // ps would show "exe"
	l, err := net.FileListener(listener)
	if err != nil {
		return err
	}
	listener.Close()
	pairer, err := newPairer(config)
	if err != nil {
		return err
	}
	logger := slog.New(slog.DiscardHandler)
	if config.Debug {
		logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	var secret [layout.SecretLen]byte
	copy(secret[:], os.Getenv(secretVariable))
	broker.New(pairer, secret, logger).Serve(l.(*net.UnixListener), func() {
		exited := []unix.PollFd{{Fd: int32(command.Fd()), Events: unix.POLLIN}}
		for _, err := unix.Poll(exited, -1); errors.Is(err, unix.EINTR); {
			_, err = unix.Poll(exited, -1)
		}
		command.Close()
	})
	return nil
}

func newPairer(config smc.Config) (*promote.Pairer, error) {
	host, _ := os.Hostname() // only shown to peers
	identity := negotiate.Identity{HostName: clc.MakeHostName(host)}
	_, _ = rand.Read(identity.PeerID[:]) // never fails
	if len(config.UEIDs) == 0 {
		config.UEIDs = []string{"SMCNET"}
	}
	for _, name := range config.UEIDs {
		eid, err := clc.ParseEID(name)
		if err != nil {
			return nil, err
		}
		identity.UEIDs = append(identity.UEIDs, eid)
	}
	return promote.NewPairer(promote.Config{
		Identity: identity, Dir: config.Dir,
		Budget: rmb.NewBudget(cmp.Or(config.MemoryLimit, defaultLimit())),
		Size:   rmb.SizeClass(cmp.Or(config.ReadBuffer, 256<<10)),
	}), nil
}

func defaultLimit() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad pointer
	return int64(info.Totalram) * int64(info.Unit) / 4
}
