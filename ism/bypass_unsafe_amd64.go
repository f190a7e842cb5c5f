package ism

import "unsafe"

const canBypass = true

// bypass copies src, which is longer than a cache line, past the cache.
func bypass(dst, src []byte) {
	head := int(-uintptr(unsafe.Pointer(&dst[0])) % cacheLine)
	tail := len(src) - (len(src)-head)%cacheLine
	copy(dst[:head], src)
	copy(dst[tail:], src[tail:])
	storeLines(&dst[head], &src[head], tail-head)
}

// storeLines copies n bytes of whole cache lines with non-temporal stores.
//
//go:noescape
func storeLines(dst, src *byte, n int)
