// Package interop tests the stack against the Linux kernel's SMC, in the lab of
// package lab. The tests carry the build tag interop, and those of RDMA cards
// also ibverbs. docs/interop.md lists the cases.
package interop
