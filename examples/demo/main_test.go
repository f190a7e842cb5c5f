package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestDemo(t *testing.T) {
	out, err := exampletest.Command(t, "-duration", "10ms", "-runs", "2").CombinedOutput()
	require.NoError(t, err, "%s", out)
	const speeds = `( +[\d.]+( GB)?/s +[\d.]+x){3}\n`
	assert.Regexp(t, `\nMode +TCP +SMC-D +SMC-R\n(HTTP.*`+speeds+`){3}(gRPC.*`+speeds+`){2}`, string(out))
}

func TestClientRefuses(t *testing.T) {
	for _, c := range []struct{ clientMode, serverMode, body, want string }{
		{"SMC-D", "TCP", "", "the connection is TCP, not SMC-D"},
		{"TCP", "SMC-D", "", `the server's end is "SMC-D"`},
		{"TCP", "TCP", strings.Repeat("x", 100), "wrong content"},
		{"TCP", "TCP", "", "wrong content"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Mode", c.serverMode)
			_, _ = w.Write([]byte(c.body))
		}))
		defer server.Close()
		cmd := exampletest.Command(t, "client", c.clientMode, server.Listener.Addr().String(), "unused")
		_, err := cmd.StdinPipe() // a child runs while its input is open
		require.NoError(t, err)
		out, err := cmd.CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(out), c.want)
	}
}
