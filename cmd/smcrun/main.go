// Smcrun runs an unmodified TCP program with its local connections on shared memory.
//
// Run "smcrun -h" for its flags. docs/smcrun.md is the manual.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
)

// The statuses of smcrun's own failures, as env(1) has them.
const (
	exitFailure       = 125
	exitNotExecutable = 126
	exitNotFound      = 127
)

// A statusError chooses the exit status. Any other error gives exitFailure.
type statusError struct {
	error
	status int
}

func main() {
	if runAsBroker() {
		return
	}
	o, err := parseOptions(os.Args[1:])
	switch {
	case err != nil:
	case o.help:
		fmt.Print(usage)
	case o.version:
		fmt.Println("smcrun", version())
	default:
		err = launch(o)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "smcrun:", err)
		failure := statusError{status: exitFailure}
		errors.As(err, &failure)
		os.Exit(failure.status)
	}
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
