package ctl

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMistakesAreNamed(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"smcctl ss --pid redis":                "not a process ID",
		"smcctl ss --pid 0":                    "not a process ID",
		"smcctl stats reset --pid=":            "no process ID",
		"smcss -l -a":                          "none of the others",
		"smcss -R -D":                          "none of the others",
		"smcctl stats speed":                   "not one of all, connections",
		"smcctl stats reset co":                "not one of all, connections",
		"smcctl stats --by port":               "total, process, linkgroup or link",
		"smcctl device eth0":                   "netdev NAME",
		"smcr linkgroup xyz":                   "not the ID of a link group",
		"smcctl linkgroup -m tcp":              "smcd or smcr",
		"smcctl link timeout soon":             "a time such as",
		"smcctl ueid add a_b":                  "not an EID",
		"smcctl trace -k data":                 "--payload",
		"smcctl trace --payload 9999":          "up to 4096",
		"smcctl top -i 0":                      "at least 100ms",
		"smcctl check 127.0.0.1:0":             "from 1 to 65535",
		"smcctl check ./db":                    "HOST:PORT",
		"smcctl stats --by port --linkgroup 1": "total, process, linkgroup or link",
		"smcctl stats reset --linkgroup=":      "not the ID of a link group",
		"smcr seid":                            "unknown command",
	} {
		assert.Contains(t, checker(t).fail(exitUsage, line), want, line)
	}
}

func TestManualAndCompletion(t *testing.T) {
	t.Parallel()
	o, dir := operator{TB: t}, t.TempDir()
	o.run("smcctl manual " + dir)
	o.run("smcctl manual --aliases " + dir)
	for file, want := range map[string]string{
		"man/man8/smcctl.8":                     "smcctl-check(8)",
		"man/man8/smcctl-link-migrate.8":        "smcctl link migrate ID PORT",
		"man/man8/smcss.8":                      "--listening",
		"bash-completion/completions/smcctl":    "__start_smcctl",
		"zsh/vendor-completions/_smcctl":        "#compdef smcctl",
		"fish/vendor_completions.d/smcctl.fish": "complete -c smcctl",
	} {
		content, err := os.ReadFile(filepath.Join(dir, file))
		require.NoError(t, err)
		assert.Contains(t, string(content), want)
	}
	assert.Contains(t, o.run("smcctl __complete stats reset re"), "retransmissions\n")
	assert.Contains(t, o.run("smcd __complete l"), "linkgroup\t")
}
