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
}

const maxCallers = 32

var workloads = [...]workload{
	{"100 B, one at a time", 100, 1},
	{"100 B, 32 at a time", 100, maxCallers},
	{"4 MiB bodies", largeBody, 1},
}

func (w workload) format(rate float64) string {
	if w.size == largeBody {
		return fmt.Sprintf("%.2f GB/s", rate*largeBody/1e9)
	}
	return fmt.Sprintf("%.0f requests/s", rate)
}

type result struct {
	Mode  string                  // that the connections had
	Rates [len(workloads)]float64 // requests a second
}

// client runs the workloads against the server and prints the result.
func client(mode, address string) error {
	dial := new(smc.Dialer).DialContext
	if mode == smc.ModeTCP.String() {
		dial = new(net.Dialer).DialContext
	}
	var had atomic.Value
	transport := &http.Transport{
		MaxIdleConnsPerHost: maxCallers,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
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
		},
	}
	f := fetcher{&http.Client{Transport: transport}, mode, address, content()}

	var r result
	for i, w := range workloads {
		var err error
		if r.Rates[i], err = f.measure(w); err != nil {
			return err
		}
	}
	transport.CloseIdleConnections()
	r.Mode = had.Load().(string)
	return json.NewEncoder(os.Stdout).Encode(r)
}

type fetcher struct {
	client        *http.Client
	mode, address string
	content       []byte
}

// measure returns the rate of requests.
func (f fetcher) measure(w workload) (float64, error) {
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
				errs[i] = f.get(ctx, w.size, buf)
				requests.Add(1)
			}
		})
	}
	callers.Wait()
	return float64(requests.Load()) / time.Since(began).Seconds(), cmp.Or(errs...)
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
