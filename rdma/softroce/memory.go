package softroce

import (
	"fmt"

	"github.com/smcnet/smcnet/rdma"
)

// A domain is a protection domain.
type domain struct {
	dev    *Device // immutable
	closed bool    // guarded by dev.mu
}

// AllocPD implements [rdma.Device].
func (d *Device) AllocPD() (rdma.PD, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, rdma.ErrClosed
	}
	return &domain{dev: d}, nil
}

func (pd *domain) Register(buf []byte, access rdma.Access) (rdma.MR, error) {
	d := pd.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.closed || pd.closed:
		return nil, rdma.ErrClosed
	case len(buf) == 0:
		return nil, fmt.Errorf("%w: empty memory region", rdma.ErrInvalid)
	}
	if access&rdma.RemoteWrite != 0 {
		access |= rdma.LocalWrite
	}
	// A made-up address tells the peer nothing about this process.
	r := &region{pd: pd, access: access, addr: (uint64(random()) + 1) << 12, buf: buf}
	for r.key == 0 || d.regions[r.key] != nil {
		r.key = rdma.RKey(random())
	}
	d.regions[r.key] = r
	return r, nil
}

func (pd *domain) Close() error {
	d := pd.dev
	d.mu.Lock()
	defer d.unlock()
	pd.closed = true
	for _, q := range d.qps {
		if q.pd == pd {
			q.close()
		}
	}
	for _, r := range d.regions {
		if r.pd == pd {
			r.close()
		}
	}
	return nil
}

// find returns the region of pd that has the key and the rights, or nil.
func (pd *domain) find(key rdma.RKey, need rdma.Access) *region {
	r := pd.dev.regions[key]
	if r == nil || r.pd != pd || r.access&need != need {
		return nil
	}
	return r
}

// local checks a buffer of a work request.
func (pd *domain) local(key rdma.LKey, buf []byte, need rdma.Access) (span, bool) {
	if len(buf) == 0 {
		return span{}, true
	}
	r := pd.find(rdma.RKey(key), need)
	return span{r, buf}, r != nil && contains(r.buf, buf)
}

// remote checks a range that the peer names. An empty one needs no key.
func (pd *domain) remote(key rdma.RKey, addr uint64, length uint32, need rdma.Access) (span, bool) {
	if length == 0 {
		return span{}, true
	}
	r := pd.find(key, need)
	if r == nil {
		return span{}, false
	}
	offset, size := addr-r.addr, uint64(len(r.buf))
	if offset > size || uint64(length) > size-offset {
		return span{}, false
	}
	return span{r, r.buf[offset:][:length]}, true
}

// A region is a memory region. One key serves as both its LKey and its RKey.
type region struct {
	pd     *domain // immutable, like the next three
	key    rdma.RKey
	addr   uint64
	access rdma.Access
	buf    []byte // guarded by pd.dev.mu; nil once closed
}

func (r *region) Addr() uint64    { return r.addr }
func (r *region) LKey() rdma.LKey { return rdma.LKey(r.key) }
func (r *region) RKey() rdma.RKey { return r.key }

func (r *region) Close() error {
	r.pd.dev.mu.Lock()
	defer r.pd.dev.mu.Unlock()
	r.close()
	return nil
}

func (r *region) close() {
	if r.buf != nil {
		r.buf = nil
		delete(r.pd.dev.regions, r.key)
	}
}

// A span is memory that was found to be in a region. Whoever keeps one while
// Device.mu is released must ask revoked before touching it again.
type span struct {
	region *region // nil if the memory is empty or the device's own
	buf    []byte
}

func (s span) revoked() bool { return s.region != nil && s.region.buf == nil }

// packets returns how many packets carry the span.
func (s span) packets(mtu int) int { return max(1, (len(s.buf)+mtu-1)/mtu) }

// segment returns the part of the span that is in packet i.
func (s span) segment(i, mtu int) []byte { return s.buf[i*mtu : min((i+1)*mtu, len(s.buf))] }
