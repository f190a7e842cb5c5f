package ism

import (
	"encoding/binary"
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/smcnet/smcnet/cdc"
)

// A remoteDMB is a buffer that the remote device registered. It stays mapped
// until it is revoked and its last attachment has ended.
type remoteDMB struct {
	token       Token
	size, count int
	first       SignalIndex
	memory      memory
	revoked     atomic.Bool
	attachments int // guarded by peer.mu
}

// addRemote maps a new buffer, or says why not.
func (p *peer) addRemote(m message, fds []int) unix.Errno {
	r := &remoteDMB{token: m.Token, size: int(m.Size), count: int(m.Count), first: m.Index}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case len(fds) == 0:
		return unix.EMFILE
	case len(p.remotes) >= maxDMBs:
		return unix.ENOSPC
	case !validDMB(r.size, r.count) || p.remotes[r.token] != nil:
		return unix.EINVAL
	}
	var err error
	if r.memory, err = mapMemory(fds[0], dataOffset+r.size*r.count); err != nil {
		errno := unix.EINVAL
		errors.As(err, &errno)
		return errno
	}
	p.remotes[r.token] = r
	p.device.mu.Lock()
	defer p.device.mu.Unlock()
	p.device.dmbs[dmbKey{p.remote(), r.token}] = p
	return 0
}

// revoke reports whether the token was valid.
func (p *peer) revoke(t Token) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.remotes[t]
	if r == nil || r.revoked.Swap(true) {
		return false
	}
	p.unmapIfUnused(r)
	p.device.mu.Lock()
	defer p.device.mu.Unlock()
	delete(p.device.dmbs, dmbKey{p.remote(), t})
	return true
}

func (p *peer) unmapIfUnused(r *remoteDMB) {
	if r.attachments == 0 && r.revoked.Load() {
		r.memory.unmap()
		delete(p.remotes, r.token)
	}
}

type attachment struct {
	peer   *peer
	dmb    *remoteDMB
	header *header
	pages  []byte
	signal SignalIndex
	copier copier
}

func (p *peer) AttachDMB(t Token, index int) (Attachment, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.remotes[t]
	if r == nil || r.revoked.Load() {
		return nil, ErrToken
	}
	if index < 0 || index >= r.count {
		return nil, ErrRange
	}
	r.attachments++
	return &attachment{p, r, r.memory.header(index), r.memory.pages(index, r.size), r.first + SignalIndex(index), copier{}}, nil
}

func (a *attachment) Size() int { return len(a.pages) }

func (a *attachment) MoveData(signal bool, offset int, p []byte) error {
	if a.dmb.revoked.Load() {
		return ErrToken
	}
	if offset < 0 || len(p) > len(a.pages)-offset {
		return ErrRange
	}
	if offset >= cdc.SlotLen {
		a.copier.copy(a.pages[offset-cdc.SlotLen:], p)
	} else {
		if offset%8 != 0 || len(p)%8 != 0 || offset+len(p) > cdc.SlotLen {
			return ErrRange
		}
		for word := offset / 8; len(p) > 0; word, p = word+1, p[8:] {
			a.header.words()[word].Store(binary.NativeEndian.Uint64(p))
		}
	}
	if signal && a.header.bell.Load() != 0 && a.header.bell.Swap(0) != 0 {
		a.peer.signal(a.signal)
	}
	return nil
}

func (a *attachment) Progress() (producer, note cdc.Word) {
	producer, _ = a.header.slot.Load()
	return producer, cdc.Word(a.header.note.Load())
}

func (a *attachment) Trim() { trim(a.pages) }

func (a *attachment) Detach() {
	a.peer.mu.Lock()
	defer a.peer.mu.Unlock()
	a.dmb.attachments--
	a.peer.unmapIfUnused(a.dmb)
}
