package cdc

import "fmt"

// A State is a connection's state (RFC 7609, 4.8), numbered as in Linux.
type State uint8

// The states of an established connection.
const (
	Active           State = 1
	Closed           State = 7
	PeerCloseWait1   State = 20
	PeerCloseWait2   State = 21
	AppCloseWait1    State = 22
	AppCloseWait2    State = 23
	AppFinCloseWait  State = 24
	PeerFinCloseWait State = 25
	PeerAbortWait    State = 26
	ProcessAbort     State = 27
)

var stateNames = map[State]string{
	Active: "ACTIVE", Closed: "CLOSED",
	PeerCloseWait1: "PEERCLOSEWAIT1", PeerCloseWait2: "PEERCLOSEWAIT2",
	AppCloseWait1: "APPCLOSEWAIT1", AppCloseWait2: "APPCLOSEWAIT2",
	AppFinCloseWait: "APPFINCLOSEWAIT", PeerFinCloseWait: "PEERFINCLOSEWAIT",
	PeerAbortWait: "PEERABORTWAIT", ProcessAbort: "PROCESSABORT",
}

func (s State) String() string {
	if name, ok := stateNames[s]; ok {
		return name
	}
	return fmt.Sprintf("State(%d)", uint8(s))
}

// A Closer is the close state machine of one end. Its zero value is Active.
// The end that stops first takes the upper path:
//
//	     send D, C or A            get D                 get C
//	   +-> PeerCloseWait1 ---> PeerCloseWait2 ---> AppFinCloseWait --+
//	Active                                                          Closed
//	   +-> AppCloseWait1  ---> AppCloseWait2  ---> PeerFinCloseWait -+
//	     get D or C                send D                close
//
// Getting A leads to ProcessAbort and losing the link group to PeerAbortWait.
// Closed, the only state in which the ring may be reused, needs the program's
// close and either the peer's final flag or the end of the link group.
type Closer struct {
	sent, received Flags
	first          bool // we stopped before the peer did
	closed, lost   bool
}

// Shutdown records that the program has finished writing.
func (c *Closer) Shutdown() { c.send(DoneWriting) }

// Abort records that the connection must be reset.
func (c *Closer) Abort() { c.send(AbnormalClose) }

// Close records the program's close. An abnormal one, as with unread data,
// is a reset for the peer.
func (c *Closer) Close(abnormal bool) {
	c.closed = true
	if abnormal || c.received&AbnormalClose != 0 {
		c.send(AbnormalClose)
	} else {
		c.send(ConnClosed)
	}
}

func (c *Closer) send(f Flags) {
	if c.sent&Final != 0 {
		return
	}
	c.first = c.first || c.received == 0
	c.sent |= f
}

// Receive records the flags of a message from the peer.
func (c *Closer) Receive(f Flags) { c.received |= f & Closing }

// Lose records that the peer can no longer reach the ring.
func (c *Closer) Lose() { c.lost = true }

// Flags returns the state flags that messages to the peer must now carry.
func (c *Closer) Flags() Flags { return c.sent }

// State returns the current state.
func (c *Closer) State() State {
	switch {
	case c.closed && (c.lost || c.received&Final != 0):
		return Closed
	case c.received&AbnormalClose != 0:
		return ProcessAbort
	case c.lost:
		return PeerAbortWait
	case c.first && c.received&ConnClosed != 0:
		return AppFinCloseWait
	case c.first && c.received != 0:
		return PeerCloseWait2
	case c.first:
		return PeerCloseWait1
	case c.closed:
		return PeerFinCloseWait
	case c.sent != 0:
		return AppCloseWait2
	case c.received != 0:
		return AppCloseWait1
	}
	return Active
}
