//go:build !linux

package main

import (
	"errors"
	"os"
	"os/exec"
)

func runAsBroker() bool { return false }

// launch runs the command as a child, on plain TCP.
func launch(o options) error {
	path, err := exec.LookPath(o.command[0])
	if err != nil {
		return statusError{err, exitNotFound}
	}
	if err := o.runPlain(errors.New("SMC needs Linux")); err != nil {
		return err
	}
	cmd := exec.Command(path, o.command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return statusError{err, exitNotExecutable}
	}
	os.Exit(cmd.ProcessState.ExitCode())
	return nil
}
