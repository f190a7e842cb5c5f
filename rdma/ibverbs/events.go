//go:build linux && cgo && ibverbs

package ibverbs

import "C"

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/smcnet/smcnet/rdma"
)

// An eventFile lets a goroutine wait in Go's poller, and not in a thread of its
// own, for an event on one of libibverbs's descriptors.
type eventFile struct{ file *os.File }

// newEventFile makes fd non-blocking. It stays the library's to close.
func newEventFile(fd C.int) (*eventFile, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, failure("fcntl", err)
	}
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, failure("fcntl", err)
	}
	return &eventFile{os.NewFile(uintptr(own), "verbs events")}, nil
}

// wait calls take whenever there may be an event, until it gets one. It returns
// [rdma.ErrClosed] after Close, and when the card has been removed.
func (f *eventFile) wait(take func() C.int) error {
	var errno unix.Errno
	raw, err := f.file.SyscallConn()
	if err == nil {
		err = raw.Read(func(uintptr) bool {
			errno = unix.Errno(take())
			return errno != unix.EAGAIN
		})
	}
	if err != nil || errno != 0 {
		return rdma.ErrClosed
	}
	return nil
}

// Close wakes wait. Once it returns, no call of take is running or will start.
func (f *eventFile) Close() error { return f.file.Close() }
