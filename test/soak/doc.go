// Package soak runs mixed traffic in every mode while processes are killed and
// stopped, links fail and packets are lost. It needs root and the build tag
// soak: run make soak, or
//
//	go test -tags soak -timeout 0 -v ./test/soak -duration 20m -connections 100000
//
// Every byte of every stream is checked. A connection between processes that
// are never killed must not fail at all, and no connection may hang.
package soak
