package main

import (
	"debug/elf"
	"encoding/binary"
	"os"
	"os/signal"
	"reflect"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const ignored = 1 // SIG_IGN

// restoreSignals gives this thread the ignored and blocked signals that smcrun
// started with, ready for exec. Otherwise a service that systemd starts with
// SIGPIPE ignored would be killed by its first broken connection.
//
// Go replaces that state before main runs, and has no API for its record of it,
// so we read the record as a debugger would. A stripped binary has no symbols,
// and passes on only an ignored SIGHUP and SIGINT.
func restoreSignals() {
	runtime.LockOSThread()
	record := readVariables("runtime.fwdSig", "runtime.initSigmask")
	var handlers [65]uint64
	if _, err := binary.Decode(record["runtime.fwdSig"], binary.NativeEndian, &handlers); err != nil {
		return
	}
	for sig, handler := range handlers {
		if handler == ignored {
			signal.Ignore(syscall.Signal(sig))
		}
	}
	var mask unix.Sigset_t
	if copy((*[8]byte)(unsafe.Pointer(&mask))[:], record["runtime.initSigmask"]) > 0 {
		_ = unix.PthreadSigmask(unix.SIG_SETMASK, &mask, nil) // fails only for bad arguments
	}
}

// readVariables returns the bytes of those of our variables that it can find.
func readVariables(names ...string) map[string][]byte {
	values := map[string][]byte{}
	self, err := elf.Open("/proc/self/exe")
	if err != nil {
		return values
	}
	defer self.Close()
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		return values
	}
	defer memory.Close()

	symbols, _ := self.Symbols()
	var shift uint64 // of a position-independent executable
	for _, s := range symbols {
		if s.Name == "main.main" {
			shift = uint64(reflect.ValueOf(main).Pointer()) - s.Value
		}
	}
	for _, s := range symbols {
		if slices.Contains(names, s.Name) {
			value := make([]byte, s.Size)
			if _, err := memory.ReadAt(value, int64(s.Value+shift)); err == nil {
				values[s.Name] = value
			}
		}
	}
	return values
}
