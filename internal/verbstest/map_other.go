//go:build !linux

package verbstest

import "testing"

// Map returns zeroed memory. Only simulated devices exist on this system.
func Map(_ testing.TB, size int) []byte { return make([]byte, size) }
