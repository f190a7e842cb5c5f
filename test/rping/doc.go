// Package rping tests smcctl ping, the connection manager and RMPP against Linux
// in the kernel lab. Its tests need the build tag interop.
package rping
