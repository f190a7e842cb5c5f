package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/smcnet/smcnet/internal/control"
)

const (
	minInterval = 100 * time.Millisecond
	firstFrame  = 250 * time.Millisecond // on a terminal, whatever the interval
	resizePoll  = 100 * time.Millisecond
)

type topOptions struct {
	scope
	interval pingTime
	frames   int
}

func topCommand() *cobra.Command {
	o := &topOptions{interval: pingTime(time.Second)}
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch throughput and fallbacks",
		Long: `Show each process's throughput and fallbacks, the reasons for those, and the
busiest connections. Rates are bytes or calls a second, in powers of 1000. Press q
to leave. With -n or --json, or into a pipe, it prints one frame after another.`,
		Example: `  smcctl top
  smcctl top -i 5 -n 12 --json    a minute, one JSON object every 5 seconds`,
		Args: cobra.NoArgs,
		RunE: o.run,
	}
	o.addListingFlags(cmd)
	cmd.Flags().VarP(&o.interval, "interval", "i", "time between frames")
	cmd.Flags().IntVarP(&o.frames, "count", "n", 0, "stop after this many `frames`")
	return cmd
}

func (o *topOptions) run(cmd *cobra.Command, _ []string) error {
	if time.Duration(o.interval) < minInterval {
		return usageError(fmt.Errorf("the interval must be at least %v", minInterval))
	}
	if o.frames < 0 {
		return usageError(fmt.Errorf("count %d is negative", o.frames))
	}
	o.absolute = true // a reset must not look like a negative rate
	first, err := o.ask(cmd, control.Request{Op: control.OpSnapshot, Connections: true})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	out := cmd.OutOrStdout()
	if fd, ok := terminal(out); ok && !o.asJSON && o.frames == 0 && os.Getenv("TERM") != "dumb" {
		return show(out, fd, o.watch(ctx, first, min(firstFrame, time.Duration(o.interval))), cancel)
	}
	n := 0
	for f := range o.watch(ctx, first, time.Duration(o.interval)) {
		if o.asJSON {
			err = printJSON(out, f)
		} else {
			err = printBlocks(out, f.lines(batchHeight), nil)
		}
		if n++; err != nil || n == o.frames {
			o.problems = f.problems
			return o.finish(cmd, err)
		}
	}
	return nil
}

// watch sends frames until ctx ends.
func (o *topOptions) watch(ctx context.Context, before []control.Answer, wait time.Duration) <-chan *frame {
	frames := make(chan *frame)
	go func() {
		defer close(frames)
		for ; ; wait = time.Duration(o.interval) {
			select {
			case <-time.After(wait):
			case <-ctx.Done():
			}
			now, problems := o.survey(ctx, control.Request{Op: control.OpSnapshot, Connections: true, Absolute: true})
			if ctx.Err() != nil {
				return
			}
			select {
			case frames <- newFrame(before, now, problems):
				before = now
			case <-ctx.Done():
			}
		}
	}()
	return frames
}

// The terminal's control sequences.
const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l" // the other screen, no cursor, no wrapping
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[2K"
	clearBelow  = "\x1b[J"
	reverse     = "\x1b[7m"
	plain       = "\x1b[m"
)

// show draws frames on a terminal until they end. A key that means "leave" calls quit.
func show(out io.Writer, fd int, frames <-chan *frame, quit func()) error {
	keys := int(os.Stdin.Fd())
	if state, err := term.MakeRaw(keys); err == nil { // otherwise only a signal ends it
		defer term.Restore(keys, state) //nolint:errcheck // the terminal has gone
		go awaitQuit(os.Stdin, quit)
	}
	fmt.Fprint(out, enterScreen)
	defer fmt.Fprint(out, leaveScreen)
	var current *frame
	var drawn string
	for resized := time.Tick(resizePoll); ; {
		select {
		case <-resized:
		case current = <-frames:
			if current == nil {
				return nil
			}
		}
		width, height, err := term.GetSize(fd)
		if err != nil || width == 0 || height == 0 {
			width, height = 80, 24
		}
		if screen := current.screen(width, height); screen != drawn {
			if _, err := io.WriteString(out, screen); err != nil {
				return err
			}
			drawn = screen
		}
	}
}

func awaitQuit(keys io.Reader, quit func()) {
	const ctrlC, ctrlD = "\x03", "\x04"
	defer quit()
	for key := make([]byte, 1); ; {
		if _, err := keys.Read(key); err != nil || strings.Contains("qQ"+ctrlC+ctrlD, string(key)) {
			return
		}
	}
}

// screen returns what draws the frame, which may be nil.
func (f *frame) screen(width, height int) string {
	if f == nil {
		return ""
	}
	lines := f.lines(height)
	lines[0] += "   q quits"
	lines = lines[:min(len(lines), height)]
	for i := len(lines) - 1; i >= 0; i-- {
		line := fmt.Sprintf("%.*s", width, lines[i])
		if i > 0 && lines[i-1] == "" { // a table's headings
			line = fmt.Sprintf("%s%-*s%s", reverse, width, line, plain)
		}
		lines[i] = clearLine + line
	}
	if len(lines) < height {
		lines = append(lines, clearBelow)
	}
	return home + strings.Join(lines, "\r\n")
}
