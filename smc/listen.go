package smc

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"
)

// Listen is [net.Listen] for the networks "tcp", "tcp4" and "tcp6". The result
// is a [*Listener].
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Wrap makes a [*Listener] of a [*net.TCPListener] that was made elsewhere, as
// by socket activation. The result owns l.
func Wrap(l net.Listener) (net.Listener, error) { return new(ListenConfig).Wrap(l) }

// A ListenConfig holds options for listening. All but Stack are those of
// [net.ListenConfig].
type ListenConfig struct {
	Control         func(network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Stack owns the listener and its connections. Nil means the default stack.
	Stack *Stack
}

// Listen listens on the address. The result is a [*Listener].
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	s, err := stackFor(lc.Stack, network)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	defer s.users.Done()
	config := net.ListenConfig{
		KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig,
		Control: func(network, address string, c syscall.RawConn) error {
			if lc.Control != nil {
				if err := lc.Control(network, address, c); err != nil {
					return err
				}
			}
			return s.sendOption(c)
		},
	}
	config.SetMultipathTCP(false)
	tcp, err := config.Listen(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return s.newListener(network, tcp.(*net.TCPListener), false), nil
}

// Wrap is the package's [Wrap] with lc's Stack. The other options are not used.
func (lc *ListenConfig) Wrap(l net.Listener) (net.Listener, error) {
	fail := func(err error) (net.Listener, error) {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Addr: l.Addr(), Err: err}
	}
	tcp, ok := l.(*net.TCPListener)
	if !ok {
		return fail(fmt.Errorf("cannot wrap a %T: it takes a *net.TCPListener", l))
	}
	s, err := stackFor(lc.Stack, "tcp")
	if err != nil {
		return fail(err)
	}
	defer s.users.Done()
	raw, err := tcp.SyscallConn()
	if err == nil {
		err = s.sendOption(raw)
	}
	if err == nil {
		err = tcp.SetDeadline(time.Time{})
	}
	if err != nil {
		return fail(err)
	}
	return s.newListener("tcp", tcp, true), nil
}
