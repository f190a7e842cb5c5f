package rmb

import (
	"os"

	"golang.org/x/sys/unix"
)

// Memory is private memory outside Go's heap, which an RDMA device can register.
// Its pages cost nothing until they are touched.
type Memory []byte

// Map returns size bytes of zeros.
func Map(size int) (Memory, error) {
	m, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// A huge page would make one byte in a ring cost 2 MiB. A kernel without
	// them refuses the advice.
	_ = unix.Madvise(m, unix.MADV_NOHUGEPAGE)
	return m, nil
}

// Discard gives back the pages of a range. They must not be pinned: a card
// would go on using the old ones.
func (m Memory) Discard(offset, size int) {
	if page := os.Getpagesize(); offset%page == 0 && size%page == 0 {
		_ = unix.Madvise(m[offset:offset+size], unix.MADV_DONTNEED) // failure only costs memory
	}
}

// Unmap frees the memory.
func (m Memory) Unmap() { _ = unix.Munmap(m) }
