package main

import (
	"math/rand/v2"
	"testing"

	"github.com/smcnet/smcnet/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestEcho(t *testing.T) {
	data := make([]byte, 8<<20) // many laps of a ring
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	exampletest.Case{
		Server: []string{"server", "127.0.0.1:0"},
		Client: []string{"client", "ADDRESS"},
		Input:  string(data),
		Output: string(data),
	}.Run(t)
}
