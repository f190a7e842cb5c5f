// Package exampletest runs an example's server and client as real processes.
package exampletest

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const beMain = "EXAMPLE_TEST_BE_MAIN"

// Main is an example's TestMain. It lets the test binary act as the example.
func Main(m *testing.M, main func()) {
	if os.Getenv(beMain) != "" {
		main()
		os.Exit(0)
	}
	os.Exit(m.Run())
}

// Command prepares a run of the example that ends with the test, or in a minute.
func Command(t *testing.T, args ...string) *exec.Cmd {
	if runtime.GOOS != "linux" {
		t.Skip("SMC needs Linux")
	}
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, self, args...)
	// By default a program built with -race sleeps for a second as it exits.
	cmd.Env = append(os.Environ(), beMain+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	return cmd
}

// A Case is a server, and one run of a client against it.
type Case struct {
	Server []string // the server's arguments
	Client []string // the client's, in which ADDRESS stands for the server's
	Input  string
	Output string
}

// Run runs c in each mode, and checks that both ends were in it.
func (c Case) Run(t *testing.T) {
	t.Run("default", func(t *testing.T) {
		mode := "SMC-D"
		if modes := strings.ToLower(os.Getenv("SMC_MODES")); strings.Contains(modes, "r") && !strings.Contains(modes, "d") {
			mode = "SMC-R"
		}
		c.run(t, mode)
	})
	t.Run("SMC-R", func(t *testing.T) {
		t.Setenv("SMC_MODES", "smcr")
		t.Setenv("SMC_PNET", "lo=TEST")
		c.run(t, "SMC-R")
	})
	t.Run("fallback", func(t *testing.T) {
		t.Setenv("SMC_MODES", "tcp")
		c.run(t, "TCP")
	})
}

func (c Case) run(t *testing.T, mode string) {
	server := Command(t, c.Server...)
	pipe, err := server.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	serverLog := bufio.NewReader(pipe)
	line, err := serverLog.ReadString('\n')
	require.NoError(t, err)
	address, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	require.True(t, ok, line)

	var args []string
	for _, arg := range c.Client {
		args = append(args, strings.ReplaceAll(arg, "ADDRESS", address))
	}
	var output, clientLog strings.Builder
	client := Command(t, args...)
	client.Stdin, client.Stdout, client.Stderr = strings.NewReader(c.Input), &output, &clientLog
	assert.NoError(t, client.Run(), "the client said: %s", &clientLog)
	assert.True(t, c.Output == output.String(), "the client printed %d bytes: %.100q", output.Len(), &output)

	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	rest, err := io.ReadAll(serverLog)
	require.NoError(t, err)
	assert.NoError(t, server.Wait(), "the server said: %s", rest)

	oneConnection := `^connected over ` + mode + ` .*\n$`
	assert.Regexp(t, oneConnection, clientLog.String())
	assert.Regexp(t, oneConnection, string(rest))
}
