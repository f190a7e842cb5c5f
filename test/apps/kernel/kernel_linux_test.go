//go:build interop

package kernel

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Options{}) }

// The wrapped program is an echo in plain C, which knows nothing of SMC.
func TestWrappedProgramAndKernel(t *testing.T) {
	smcrun, echo := filepath.Join(lab.Dir(), "smcrun"), filepath.Join(lab.Dir(), "echo")
	lab.Host.Run(t, "go build -o "+smcrun+" ../../../cmd/smcrun && gcc -Wall -Werror -o "+echo+" testdata/echo.c")
	wrapped := fmt.Sprintf("exec timeout --foreground 60 env SMCRUN_CACHE=%s SMC_TCP_OPTION=1 SMC_UEID=%s SMC_PNET=%s=LAB %s --require --smcr %s ",
		lab.Dir(), lab.UEID, lab.HostInterface, smcrun, echo)
	const size = 2_000_000
	host, guest := lab.Host.IPv4(0), lab.Guest1.IPv4(0)

	// The kernel's end checks the echo, and fails after a fallback to TCP.
	check := fmt.Sprint("check -n ", size)
	server := lab.Guest1.Start(t, "exec timeout 60 smc-peer serve 7609 "+check)
	server.Await(t, "listening")
	ours := lab.Host.Start(t, wrapped+guest.String()+" 7609 7610")
	require.Contains(t, server.Wait(t), "mode=SMC-R")

	ours.Await(t, "listening")
	require.Contains(t, lab.Guest1.Run(t, fmt.Sprint("timeout 60 smc-peer dial ", host, " 7610 ", check)), "mode=SMC-R")
	require.Equal(t, fmt.Sprintf("echoed %[1]d bytes to %[2]v\nlistening\nechoed %[1]d bytes to %[2]v\n", size, guest), ours.Wait(t))
}
