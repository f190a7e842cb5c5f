// Package lab runs Go tests against a real Linux kernel, which the kernel-lab
// script in this folder boots under QEMU. README.md is the manual.
//
// Tests that use it carry the build tag interop. [Main] moves all tests of a
// package into one boot, and [Run] gives one test a boot of its own. Either way
// the test binary starts again on the lab's network, in a cgroup of its own,
// and drives each [Guest] from there.
package lab
