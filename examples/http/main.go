// Http runs net/http over SMC: HTTP/1.1 in the clear or, given a certificate,
// HTTP/2 over TLS.
//
//	http server localhost:8080 [cert.pem key.pem]
//	http client URL [cert.pem]
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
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
	case (len(args) == 2 || len(args) == 4) && args[0] == "server":
		err = server(args[1], args[2:])
	case (len(args) == 2 || len(args) == 3) && args[0] == "client":
		err = client(args[1], args[2:])
	default:
		log.Fatal("usage: http server HOST:PORT [CERT KEY]\n       http client URL [CERT]")
	}

	// The kernel finishes sending TCP data after a process exits. For SMC, this does.
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	if err := errors.Join(err, smc.Shutdown(ctx)); err != nil {
		log.Fatal(err)
	}
}

func server(address string, certAndKey []string) error {
	l, err := smc.Listen("tcp", address)
	if err != nil {
		return err
	}
	srv := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, "hello over", r.Proto)
		}),
		ReadHeaderTimeout: 10 * time.Second,
		ConnState: func(c net.Conn, state http.ConnState) {
			if state == http.StateNew {
				logMode(c)
			}
		},
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	log.Println("listening on", l.Addr())

	failed := make(chan error, 1)
	go func() {
		if len(certAndKey) == 2 {
			failed <- srv.ServeTLS(l, certAndKey[0], certAndKey[1])
		} else {
			failed <- srv.Serve(l)
		}
	}()
	select {
	case err := <-failed:
		return err
	case <-interrupted.Done():
		stop() // a second signal does not wait for requests to finish
		return srv.Shutdown(context.Background())
	}
}

func client(url string, trustedCert []string) error {
	var dialer smc.Dialer
	transport := &http.Transport{
		// DialContext: dialer.DialContext is enough if you do not want the mode.
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dialer.DialContext(ctx, network, address)
			if err == nil {
				logMode(c)
			}
			return c, err
		},
		// Without this, a Transport that has its own dialer speaks only HTTP/1.1.
		ForceAttemptHTTP2: true,
	}
	defer transport.CloseIdleConnections()
	if len(trustedCert) == 1 {
		pem, err := os.ReadFile(trustedCert[0])
		if err != nil {
			return err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%s holds no certificate", trustedCert[0])
		}
	}

	resp, err := (&http.Client{Transport: transport}).Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: status %d", url, resp.StatusCode)
	}
	_, err = io.Copy(os.Stdout, resp.Body)
	return err
}

func logMode(c net.Conn) {
	if t, ok := c.(*tls.Conn); ok {
		c = t.NetConn()
	}
	info := c.(*smc.Conn).Info()
	log.Println("connected over", info.Mode, info.Fallback) // Fallback says why, if the mode is TCP
}
