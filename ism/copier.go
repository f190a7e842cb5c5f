package ism

import "time"

const (
	minBypass   = 8 << 10 // shorter writes are not worth timing
	cacheLine   = 64
	maxCredit   = 16   // times the write that earned it, in case that was preempted
	firstBypass = 30.0 // bytes a nanosecond, until measured
)

var epoch = time.Now()

// A copier writes into a ring that another processor reads.
//
// An ordinary store must first take its cache line back from the reader. Between
// distant cores that is several times slower than the reader's copy. A store
// that bypasses the cache is quick, but leaves the reader to fetch from memory.
// The copier mixes the two so that both ends take about as long: the slower an
// ordinary write was, the more bytes bypass the cache after it.
type copier struct {
	credit int     // bytes that may yet bypass
	speed  float64 // of bypassing, in bytes a nanosecond
}

func (c *copier) copy(dst, src []byte) {
	n := len(src)
	if !canBypass || n < minBypass {
		copy(dst, src)
		return
	}
	if c.speed == 0 {
		c.speed = firstBypass
	}
	start := time.Since(epoch)
	if c.credit >= n/2 {
		bypass(dst, src)
		c.credit -= n
		c.speed += (float64(n)/float64(time.Since(epoch)-start+1) - c.speed) / 8
		return
	}
	copy(dst, src)
	// Reading from memory is about half as fast as bypassing into it.
	earned := int(min(float64(time.Since(epoch)-start)*c.speed/2, float64(maxCredit*n))) - n
	c.credit = max(c.credit+earned, 0)
}
