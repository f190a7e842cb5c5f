// Smcctl administers and measures Shared Memory Communications.
//
// Run "smcctl --help" for its verbs and exit statuses.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

// commands returns the verbs.
func commands() []*cobra.Command {
	return []*cobra.Command{benchCommand(), pingCommand(), pnetCommand(), tcpOptionCommand()}
}

const (
	exitFailure     = 1
	exitUsage       = 2
	exitCheckFailed = 3
	exitInterrupted = 130
)

// A statusError chooses the exit status. Any other error from a verb gives exitFailure.
type statusError struct {
	error
	status int
}

func (e statusError) Unwrap() error { return e.error }

// usageError marks err as a mistake in the command line.
func usageError(err error) error { return statusError{err, exitUsage} }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends even a verb that is stuck
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run carries out one command line and returns its exit status.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	accepted := false // cobra has no type for the errors it finds in a command line
	root := &cobra.Command{
		Use:   "smcctl",
		Short: "Administer and measure Shared Memory Communications",
		Long: `Administer and measure Shared Memory Communications (SMC-D and SMC-R).

Exit status: 0 success, 1 failure, 2 wrong usage, 3 a requested check did not
pass, 130 interrupted.`,
		Example: `  smcctl bench                    compare SMC with TCP on this machine
  smcctl pnet add NET1 -I eth0    allow SMC-R on eth0
  smcctl help bench               explain one verb`,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
			accepted = err == nil
			return err
		},
	}
	root.AddCommand(commands()...)
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if ctx.Err() != nil {
		fmt.Fprintln(stderr, "smcctl: interrupted")
		return exitInterrupted
	}
	if !accepted {
		err = usageError(err)
	}
	status := exitFailure
	if e, ok := errors.AsType[statusError](err); ok {
		status = e.status
	}
	fmt.Fprintf(stderr, "smcctl: %v\n", err)
	if status == exitUsage {
		fmt.Fprintf(stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
	}
	return status
}
