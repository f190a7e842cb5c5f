package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/smcnet/smcnet/smc"
)

type workload struct {
	name          string
	size, callers int
	grpc          bool
}

const maxCallers = 32

var workloads = [...]workload{
	{name: "HTTP, 100 B, one at a time", size: 100, callers: 1},
	{name: "HTTP, 100 B, 32 at a time", size: 100, callers: maxCallers},
	{name: "HTTP, 4 MiB bodies", size: largeBody, callers: 1},
	{name: "gRPC, one call at a time", grpc: true, callers: 1},
	{name: "gRPC, 32 calls at a time", grpc: true, callers: maxCallers},
}

func (w workload) format(rate float64) string {
	if w.size == largeBody {
		return fmt.Sprintf("%.2f GB/s", rate*largeBody/1e9)
	}
	return fmt.Sprintf("%.0f/s", rate)
}

type result struct {
	Mode  string                  // that the connections had
	Rates [len(workloads)]float64 // requests a second
}

// client runs the workloads against the server and prints the result.
func client(mode string, at addresses) error {
	dial := new(smc.Dialer).DialContext
	if mode == smc.ModeTCP.String() {
		dial = new(net.Dialer).DialContext
	}
	var had atomic.Value
	dialChecked := func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		got, fallback := modeOf(c)
		if got != mode {
			c.Close()
			return nil, fmt.Errorf("the connection is %s, not %s: %s", got, mode, fallback)
		}
		had.Store(got)
		return c, nil
	}
	transport := &http.Transport{MaxIdleConnsPerHost: maxCallers, DialContext: dialChecked}
	defer transport.CloseIdleConnections()
	f := fetcher{&http.Client{Transport: transport}, mode, at.HTTP, content()}
	channel, err := dialGRPC(at.GRPC, dialChecked)
	if err != nil {
		return err
	}
	defer channel.Close()

	var r result
	for i, w := range workloads {
		request := func(ctx context.Context, buf []byte) error { return f.get(ctx, w.size, buf) }
		if w.grpc {
			request = func(ctx context.Context, _ []byte) error { return callGRPC(ctx, channel) }
		}
		if r.Rates[i], err = w.measure(request); err != nil {
			return err
		}
	}
	r.Mode = had.Load().(string)
	return json.NewEncoder(os.Stdout).Encode(r)
}

// measure returns the rate of requests.
func (w workload) measure(request func(ctx context.Context, buf []byte) error) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), *duration+30*time.Second)
	defer cancel()
	var callers sync.WaitGroup
	var requests atomic.Int64
	errs := make([]error, w.callers)
	began := time.Now()
	for i := range errs {
		callers.Go(func() {
			buf := make([]byte, min(w.size+1, 64<<10))
			for more := true; more; more = errs[i] == nil && time.Since(began) < *duration {
				errs[i] = request(ctx, buf)
				requests.Add(1)
			}
		})
	}
	callers.Wait()
	return float64(requests.Load()) / time.Since(began).Seconds(), cmp.Or(errs...)
}

type fetcher struct {
	client        *http.Client
	mode, address string
	content       []byte
}

// get fetches size bytes from a random offset, and checks them all.
func (f fetcher) get(ctx context.Context, size int, buf []byte) error {
	offset := rand.IntN(maxOffset)
	url := fmt.Sprintf("http://%s/%d/%d", f.address, offset, size)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := f.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if got := resp.Header.Get("Mode"); got != f.mode {
		return fmt.Errorf("%s: the server's end is %q, not %s", url, got, f.mode)
	}
	for want := f.content[offset : offset+size]; ; {
		n, err := resp.Body.Read(buf)
		var right bool
		if want, right = bytes.CutPrefix(want, buf[:n]); !right || err == io.EOF && len(want) > 0 {
			return fmt.Errorf("%s: wrong content", url)
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}
