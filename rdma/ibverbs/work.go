//go:build linux && cgo && ibverbs

package ibverbs

// #include "shim.h"
import "C"

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/smcnet/smcnet/rdma"
)

// A workID is what the card knows a request by. From the top: one bit for the
// receive queue, the queue pair's serial, and the request's sequence number.
type workID uint64

const (
	recvBit   workID = 1 << 63
	maxSerial        = 1<<31 - 1
)

func (id workID) serial() uint32   { return uint32(id>>32) & maxSerial }
func (id workID) sequence() uint32 { return uint32(id) }

// A workQueue counts outstanding requests, so that a batch which would not fit
// is refused whole, and keeps their owner's IDs.
type workQueue struct {
	depth   int
	ids     []uint64      // by sequence number, a power of two long
	posted  uint32        // guarded by queuePair.mu
	retired atomic.Uint32 // written under completionQueue.mu
}

func (w *workQueue) init(depth int) {
	w.depth, w.ids = depth, make([]uint64, 1<<bits.Len(uint(depth-1)))
}

func (w *workQueue) room() int { return w.depth - int(w.posted-w.retired.Load()) }

func (w *workQueue) id(sequence uint32) *uint64 { return &w.ids[sequence&uint32(len(w.ids)-1)] }

func (q *queuePair) enter(w *workQueue, id uint64) workID {
	*w.id(w.posted) = id
	entry := workID(q.serial)<<32 | workID(w.posted)
	w.posted++
	return entry
}

// complete retires a request and the unsignalled ones before it.
func (q *queuePair) complete(id workID, wc *C.struct_ibv_wc) rdma.Completion {
	c := rdma.Completion{QPN: q.qpn, Err: statusError(wc.status)}
	w := &q.sends
	switch {
	case id&recvBit != 0:
		w, c.Op, c.Len = &q.recvs, rdma.OpRecv, int(wc.byte_len)
		if wc.status == C.IBV_WC_LOC_QP_OP_ERR { // rxe's word for it
			c.Err = rdma.ErrLength
		}
	case wc.opcode == C.IBV_WC_RDMA_WRITE:
		c.Op = rdma.OpWrite
	case wc.opcode == C.IBV_WC_RDMA_READ:
		c.Op = rdma.OpRead
	default:
		c.Op = rdma.OpSend
	}
	c.ID = *w.id(id.sequence())
	w.retired.Store(id.sequence() + 1)
	if c.Err != nil {
		q.fail(c.Err)
	}
	return c
}

// admit says whether n requests may join w. The caller holds mu.
func (q *queuePair) admit(w *workQueue, n int) error {
	if q.qp == nil {
		return rdma.ErrClosed
	}
	if err := q.Err(); err != nil {
		return err
	}
	if n > w.room() {
		return rdma.ErrQueueFull
	}
	return nil
}

// posted ends the queue pair if the card refused a batch, part of which may be
// under way. The caller holds mu.
func (q *queuePair) posted(verb string, status C.int) error {
	err := check(verb, status)
	if err != nil {
		q.fail(err)
		_ = modify(q.qp, 0, C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}) // flushes, if the card still can
	}
	return err
}

func checkSend(r *rdma.SendWR) error {
	inline := r.Flags&rdma.Inline != 0
	switch {
	case r.Op != rdma.OpSend && r.Op != rdma.OpWrite && r.Op != rdma.OpRead, inline && r.Op == rdma.OpRead:
		return fmt.Errorf("%w: %v with flags %#x on the send queue", rdma.ErrInvalid, r.Op, r.Flags)
	case len(r.Buf) > rdma.MaxMessage, inline && len(r.Buf) > rdma.MaxInline:
		return fmt.Errorf("%w: %d bytes are too many for the request", rdma.ErrInvalid, len(r.Buf))
	}
	return nil
}

var opcodes = [...]C.enum_ibv_wr_opcode{
	rdma.OpSend: C.IBV_WR_SEND, rdma.OpWrite: C.IBV_WR_RDMA_WRITE, rdma.OpRead: C.IBV_WR_RDMA_READ,
}

func (q *queuePair) PostSend(requests []rdma.SendWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.qp != nil && !q.connected {
		return rdma.ErrNotConnected
	}
	if err := q.admit(&q.sends, len(requests)); err != nil || len(requests) == 0 {
		return err
	}
	for i := range requests {
		if err := checkSend(&requests[i]); err != nil {
			return err
		}
	}
	for i := range requests {
		r, s := &requests[i], &q.sendSlots[i]
		var flags C.uint
		if r.Flags&rdma.Signaled != 0 {
			flags |= C.IBV_SEND_SIGNALED
		}
		if r.Flags&rdma.Solicited != 0 {
			flags |= C.IBV_SEND_SOLICITED
		}
		if r.Flags&rdma.Inline != 0 {
			flags |= C.IBV_SEND_INLINE
			copy((*[rdma.MaxInline]byte)(unsafe.Pointer(&s.data))[:], r.Buf)
		}
		// A card lets a request overtake the READ before it.
		if q.afterRead {
			flags |= C.IBV_SEND_FENCE
		}
		q.afterRead = r.Op == rdma.OpRead

		s.wr.wr_id = C.uint64_t(q.enter(&q.sends, r.ID))
		s.wr.opcode, s.wr.send_flags = opcodes[r.Op], flags
		s.sge = scatter(r.Buf, r.LKey)
		s.remote_addr, s.rkey = C.uint64_t(r.RemoteAddr), C.uint32_t(r.RKey)
	}
	return q.posted("ibv_post_send", C.post_send(q.qp, &q.sendSlots[0], C.int(len(requests))))
}

func (q *queuePair) PostRecv(requests []rdma.RecvWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.admit(&q.recvs, len(requests)); err != nil || len(requests) == 0 {
		return err
	}
	for i := range requests {
		r, s := &requests[i], &q.recvSlots[i]
		s.wr.wr_id = C.uint64_t(recvBit | q.enter(&q.recvs, r.ID))
		s.sge = scatter(r.Buf, r.LKey)
	}
	return q.posted("ibv_post_recv", C.post_recv(q.qp, &q.recvSlots[0], C.int(len(requests))))
}

func scatter(buf []byte, key rdma.LKey) C.struct_ibv_sge {
	return C.struct_ibv_sge{addr: C.uint64_t(address(buf)), length: C.uint32_t(min(len(buf), rdma.MaxMessage)), lkey: C.uint32_t(key)}
}

// shim.h spells out MaxInline.
var _ [rdma.MaxInline]C.uint8_t = C.struct_send_slot{}.data
