package cdc

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var closeEvents = map[string]func(*Closer){
	"shutdown": (*Closer).Shutdown,
	"close":    func(c *Closer) { c.Close(false) },
	"unread":   func(c *Closer) { c.Close(true) },
	"abort":    (*Closer).Abort,
	"lose":     (*Closer).Lose,
	"D":        func(c *Closer) { c.Receive(DoneWriting) },
	"C":        func(c *Closer) { c.Receive(ConnClosed) },
	"A":        func(c *Closer) { c.Receive(AbnormalClose) },
}

func TestCloserTransitions(t *testing.T) {
	for _, tc := range []struct {
		events string
		state  State
		sent   Flags
	}{
		{"", Active, 0},
		{"shutdown", PeerCloseWait1, DoneWriting},
		{"close", PeerCloseWait1, ConnClosed},
		{"unread", PeerCloseWait1, AbnormalClose},
		{"shutdown D", PeerCloseWait2, DoneWriting},
		{"shutdown D close", PeerCloseWait2, DoneWriting | ConnClosed},
		{"shutdown C", AppFinCloseWait, DoneWriting},
		{"shutdown C close", Closed, DoneWriting | ConnClosed},
		{"close C", Closed, ConnClosed},
		{"close A", Closed, ConnClosed},
		{"D", AppCloseWait1, 0},
		{"C", AppCloseWait1, 0},
		{"D shutdown", AppCloseWait2, DoneWriting},
		{"D close", PeerFinCloseWait, ConnClosed},
		{"D close C", Closed, ConnClosed},
		{"C close", Closed, ConnClosed},
		{"A", ProcessAbort, 0},
		{"shutdown A", ProcessAbort, DoneWriting},
		{"A close", Closed, AbnormalClose},
		{"lose", PeerAbortWait, 0},
		{"lose close", Closed, ConnClosed},
		{"abort shutdown close", PeerCloseWait1, AbnormalClose},
	} {
		var c Closer
		for event := range strings.FieldsSeq(tc.events) {
			closeEvents[event](&c)
		}
		require.Equal(t, tc.state.String(), c.State().String(), tc.events)
		require.Equal(t, tc.sent, c.Flags(), tc.events)
	}
}

// Every order of up to five events keeps the rules that protect a ring.
func TestCloserNeverFreesALiveRing(t *testing.T) {
	var walk func(c Closer, history string, depth int)
	walk = func(c Closer, history string, depth int) {
		has := func(events ...string) bool {
			for _, e := range events {
				if strings.Contains(history, " "+e) {
					return true
				}
			}
			return false
		}
		if want := has("close", "unread") && has("C", "A", "lose"); want != (c.State() == Closed) {
			t.Fatalf("after%s the state is %v", history, c.State())
		}
		for name, event := range closeEvents {
			next := c
			event(&next)
			if sent := c.Flags(); next.Flags()&sent != sent || sent&Final != 0 && next.Flags() != sent {
				t.Fatalf("after%s, %s changes the flags from %v to %v", history, name, sent, next.Flags())
			}
			if depth > 1 {
				walk(next, history+" "+name, depth-1)
			}
		}
	}
	walk(Closer{}, "", 6)
}
