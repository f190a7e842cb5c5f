//go:build !linux

package rmb

// Memory is memory that an RDMA device can register. Only simulated devices
// exist on this system, so Go's heap will do.
type Memory []byte

// Map returns size bytes of zeros.
func Map(size int) (Memory, error) { return make(Memory, size), nil }

// Discard does nothing on this system.
func (Memory) Discard(offset, size int) {}

// Unmap leaves the memory to the garbage collector.
func (Memory) Unmap() {}
