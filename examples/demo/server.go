package main

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/smcnet/smcnet/smc"
)

const (
	largeBody = 4 << 20
	maxOffset = 4096
)

// content returns the bytes that every response is a part of, the same in both processes.
func content() []byte {
	b := make([]byte, maxOffset+largeBody)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

// modeOf returns the mode of c and, if that is a fallback to TCP, the reason.
func modeOf(c net.Conn) (mode, fallback string) {
	if c, ok := c.(*smc.Conn); ok {
		info := c.Info()
		return info.Mode.String(), info.Fallback
	}
	return smc.ModeTCP.String(), ""
}

type modeKey struct{}

type addresses struct{ HTTP, GRPC string }

// server prints its addresses, and serves until that fails.
func server(mode string) error {
	listen := smc.Listen
	if mode == smc.ModeTCP.String() {
		listen = net.Listen
	}
	l, err := listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	forGRPC, err := listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(addresses{l.Addr().String(), forGRPC.Addr().String()}); err != nil {
		return err
	}
	failed := make(chan error, 2)
	go func() { failed <- serveHTTP(l) }()
	go func() { failed <- serveGRPC(forGRPC) }()
	return <-failed
}

// serveHTTP serves slices of the content. Each response names the mode of the
// server's end of the connection.
func serveHTTP(l net.Listener) error {
	data, mux := content(), http.NewServeMux()
	mux.HandleFunc("GET /{offset}/{size}", func(w http.ResponseWriter, r *http.Request) {
		offset, err1 := strconv.Atoi(r.PathValue("offset"))
		size, err2 := strconv.Atoi(r.PathValue("size"))
		if err1 != nil || err2 != nil || offset < 0 || offset > maxOffset || size < 0 || size > largeBody {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Mode", r.Context().Value(modeKey{}).(string))
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", strconv.Itoa(size))
		_, _ = w.Write(data[offset : offset+size]) // the client checks what arrives
	})
	srv := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: time.Minute,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			mode, _ := modeOf(c)
			return context.WithValue(ctx, modeKey{}, mode)
		},
	}
	return srv.Serve(l)
}
