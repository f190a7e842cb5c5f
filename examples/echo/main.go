// Echo is an echo server and its client. But for the lines that print the mode
// and call smc.Shutdown, it is a TCP program with "smc" in place of "net".
//
//	echo server localhost:7000
//	echo client localhost:7000 <file
package main

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/smcnet/smcnet/smc"
)

func main() {
	log.SetFlags(0)
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "server":
		err = server(args[1])
	case len(args) == 2 && args[0] == "client":
		err = client(args[1])
	default:
		log.Fatal("usage: echo server|client HOST:PORT")
	}

	// The kernel finishes sending TCP data after a process exits. For SMC, this does.
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	if err := errors.Join(err, smc.Shutdown(ctx)); err != nil {
		log.Fatal(err)
	}
}

func server(address string) error {
	l, err := smc.Listen("tcp", address)
	if err != nil {
		return err
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(interrupted, func() { l.Close() })
	log.Println("listening on", l.Addr())

	for {
		c, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			return err
		}
		logMode(c)
		go func() {
			defer c.Close()
			if _, err := io.Copy(c, c); err != nil {
				log.Println(err)
			}
		}()
	}
}

// client sends standard input, and copies the echo to standard output.
func client(address string) error {
	c, err := smc.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer c.Close()
	logMode(c)

	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(c, os.Stdin)
		sent <- errors.Join(err, c.(*smc.Conn).CloseWrite())
	}()
	if _, err := io.Copy(os.Stdout, c); err != nil {
		return err
	}
	return <-sent
}

func logMode(c net.Conn) {
	info := c.(*smc.Conn).Info()
	log.Println("connected over", info.Mode, info.Fallback) // Fallback says why, if the mode is TCP
}
