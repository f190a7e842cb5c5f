package softroce

import "unsafe"

// contains reports whether inner is part of outer. Neither may be empty.
func contains(outer, inner []byte) bool {
	offset := uintptr(unsafe.Pointer(&inner[0])) - uintptr(unsafe.Pointer(&outer[0]))
	return len(inner) <= len(outer) && offset <= uintptr(len(outer)-len(inner))
}
