package main

import (
	"testing"

	"github.com/smcnet/smcnet/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestGRPC(t *testing.T) {
	exampletest.Case{
		Server: []string{"server", "127.0.0.1:0"},
		Client: []string{"client", "ADDRESS"},
		Output: "the server is SERVING\n",
	}.Run(t)
}
