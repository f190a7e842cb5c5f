// Demo moves HTTP and gRPC traffic between two processes over TCP, SMC-D and SMC-R, and
// prints the speeds side by side. It needs no root. It fails if any content is
// wrong, or if a connection is not in the mode that was meant.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"time"

	"github.com/smcnet/smcnet/smc"
)

// TCP comes first, as the yardstick. It uses package net alone.
var setups = [...]struct {
	mode smc.Mode
	env  []string
}{
	{smc.ModeTCP, nil},
	{smc.ModeSMCD, []string{"SMC_MODES=smcd"}},
	{smc.ModeSMCR, []string{"SMC_MODES=smcr", "SMC_PNET=lo=DEMO"}},
}

var (
	duration = flag.Duration("duration", 700*time.Millisecond, "length of each measurement")
	runs     = flag.Uint("runs", 1, "times that the modes take turns; the medians are shown")
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("demo: ")
	flag.Parse()
	var err error
	switch args := flag.Args(); {
	case len(args) == 0 && *runs > 0:
		err = compare()
	case len(args) == 2 && args[0] == "server":
		err = child(func() error { return server(args[1]) })
	case len(args) == 4 && args[0] == "client":
		err = child(func() error { return client(args[1], addresses{args[2], args[3]}) })
	default:
		log.Fatal("usage: demo [-duration 1s] [-runs 5]")
	}
	if err != nil {
		log.Fatal(err)
	}
}

// runPair starts a server and a client, and returns what the client measured.
func runPair(mode smc.Mode, env []string) (r result, err error) {
	var at addresses
	stopServer, err := start(env, &at, "server", mode.String())
	if err != nil {
		return r, err
	}
	stopClient, err := start(env, &r, "client", mode.String(), at.HTTP, at.GRPC)
	if err == nil {
		err = stopClient()
	}
	return r, errors.Join(err, stopServer())
}

// start runs this program again, and waits for the one JSON value that it prints.
func start(env []string, answer any, args ...string) (stop func() error, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, append([]string{"-duration", duration.String()}, args...)...)
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), os.Stderr
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	stop = func() error {
		in.Close()
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("the %s failed: %w", args[0], err)
		}
		return nil
	}
	if err := json.NewDecoder(out).Decode(answer); err != nil {
		if exit := stop(); exit != nil {
			err = exit
		}
		return nil, err
	}
	return stop, nil
}

// child runs work until it fails or standard input ends, which it also does
// when the parent is killed.
func child(work func() error) error {
	done := make(chan error, 2)
	go func() {
		if err := work(); err != nil {
			done <- err
		}
	}()
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		done <- err
	}()
	err := <-done
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	return errors.Join(err, smc.Shutdown(ctx))
}
