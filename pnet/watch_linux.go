package pnet

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// kernelPoll is how soon a change by smc_pnet is seen. The kernel's table has no events.
const kernelPoll = 2 * time.Second

// A Watcher subscribes to changes in the namespace. Changes that come close
// together give one signal. Make it before the first [Read], and none is missed.
type Watcher struct {
	Host   <-chan struct{} // a link, an address or a PNET-ID may have changed
	Routes <-chan struct{} // a route or a routing rule may have changed

	socket  *nl.NetlinkSocket
	stop    chan struct{}
	closing sync.Once
	workers sync.WaitGroup
}

// Watch starts a subscription, which needs no privilege.
func Watch() (*Watcher, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return nil, fmt.Errorf("subscribing to netlink: %w", err)
	}
	host, routes := make(chan struct{}, 1), make(chan struct{}, 1)
	w := &Watcher{Host: host, Routes: routes, socket: socket, stop: make(chan struct{})}
	w.workers.Go(func() { w.receive(host, routes) })
	if kernel, _ := findKernelTable(); kernel != 0 {
		entries, _ := kernel.entries()
		w.workers.Go(func() { w.poll(kernel, entries, host) })
	}
	return w, nil
}

func (w *Watcher) receive(host, routes chan<- struct{}) {
	for {
		messages, _, err := w.socket.Receive()
		if errors.Is(err, unix.ENOBUFS) || errors.Is(err, unix.EINVAL) { // events were lost, or one was cut short
			signal(host)
			signal(routes)
		} else if err != nil {
			return
		}
		for _, m := range messages {
			switch m.Header.Type {
			case unix.RTM_NEWROUTE, unix.RTM_DELROUTE, unix.RTM_NEWRULE, unix.RTM_DELRULE:
				signal(routes)
			default:
				signal(host)
			}
		}
	}
}

func (w *Watcher) poll(kernel kernelTable, last []Entry, host chan<- struct{}) {
	for tick := time.Tick(kernelPoll); ; {
		select {
		case <-w.stop:
			return
		case <-tick:
		}
		if entries, _ := kernel.entries(); !slices.Equal(entries, last) {
			last = entries
			signal(host)
		}
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Close ends the subscription and waits for its goroutines.
func (w *Watcher) Close() {
	w.closing.Do(func() {
		close(w.stop)
		w.socket.Close()
	})
	w.workers.Wait()
}
