package smc_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/smcnet/smcnet/smc"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	l, err := smc.Listen("tcp", "127.0.0.1:0")
	check(err)
	go func() {
		c, err := l.Accept()
		check(err)
		fmt.Fprint(c, "hello")
		c.Close()
	}()

	c, err := smc.Dial("tcp", l.Addr().String())
	check(err)
	greeting, err := io.ReadAll(c)
	check(err)
	fmt.Printf("%s over %v\n", greeting, c.(*smc.Conn).Info().Mode)

	check(smc.Shutdown(context.Background()))
	// Output: hello over SMC-D
}

// A plain server gets plain TCP, and the connection says why.
func ExampleConn_Info() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer l.Close()

	c, err := smc.Dial("tcp", l.Addr().String())
	check(err)
	info := c.(*smc.Conn).Info()
	fmt.Printf("%v: %s\n", info.Mode, info.Fallback)

	check(smc.Shutdown(context.Background()))
	// Output: TCP: the server does not offer SMC
}

func ExampleDialer_DialContext() {
	l, err := smc.Listen("tcp", "127.0.0.1:0")
	check(err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "you asked for ", r.URL.Path)
	})}
	go server.Serve(l) //nolint:errcheck // it ends with Close

	// A transport with its own dialler drops HTTP/2 unless told otherwise.
	transport := &http.Transport{DialContext: new(smc.Dialer).DialContext, ForceAttemptHTTP2: true}
	response, err := (&http.Client{Transport: transport}).Get("http://" + l.Addr().String() + "/tea")
	check(err)
	body, err := io.ReadAll(response.Body)
	check(err)
	fmt.Println(string(body))

	check(response.Body.Close())
	check(server.Close())
	check(smc.Shutdown(context.Background()))
	// Output: you asked for /tea
}

// A stack has its own settings. This one uses software RoCE on the loopback interface.
func ExampleNewStack() {
	stack, err := smc.NewStack(smc.Config{
		Modes: []smc.Mode{smc.ModeSMCR},
		PNET:  map[string]string{"lo": "TEST"},
	})
	check(err)

	l, err := (&smc.ListenConfig{Stack: stack}).Listen(context.Background(), "tcp", "127.0.0.1:0")
	check(err)
	c, err := (&smc.Dialer{Stack: stack}).Dial("tcp", l.Addr().String())
	check(err)
	fmt.Println(c.(*smc.Conn).Info().Mode)

	check(stack.Close(context.Background()))
	// Output: SMC-R
}
