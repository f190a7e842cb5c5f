package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

const resizePoll = 100 * time.Millisecond

func terminal(w io.Writer) (fd int, ok bool) {
	f, ok := w.(*os.File)
	if !ok {
		return 0, false
	}
	return int(f.Fd()), term.IsTerminal(int(f.Fd()))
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

// drawFrames draws frames on a terminal until they end. A key that means "leave" calls quit.
func drawFrames(out io.Writer, fd int, frames <-chan *frame, quit func()) error {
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
