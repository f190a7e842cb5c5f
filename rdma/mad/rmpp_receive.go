package mad

import (
	"bytes"
	"time"

	"github.com/smcnet/smcnet/rdma"
)

// Linux's values.
const (
	rmppWindow   = 64               // segments granted at a time
	rmppPatience = 40 * time.Second // for a whole transfer
	rmppMemory   = 10 * time.Second // of a complete one, in case its last ACK is lost
)

// A transferKey tells incoming transfers apart.
type transferKey struct {
	gid      rdma.GID
	udpPort  uint16
	tid      TID
	class    Class
	response bool
}

func keyOf(peer rdma.Address, h Header, response bool) transferKey {
	return transferKey{peer.GID, peer.UDPPort, h.TID, h.Class, response}
}

// A transfer is the receiving end of RMPP. It keeps no segment that comes early.
type transfer struct {
	agent   *Agent
	key     transferKey
	request *Transaction // what it answers, if it is a response and not complete
	msg     Message      // with the data so far, which counts in Port.buffered
	timer   *time.Timer

	announced uint32 // the length in the first segment, or 0 if the sender did not know
	received  uint32
	window    uint32
	inGap     bool // the sender has been told what is missing
	complete  bool
	response  *Packet // our plain response, once it has been sent
}

// receiveSegment takes in DATA, given its transfer or nil.
func (p *Port) receiveSegment(peer rdma.Address, packet *Packet, in *transfer) {
	if in == nil {
		if in = p.begin(peer, packet); in == nil {
			return
		}
	}
	switch n := packet.RMPP.Segment; {
	case in.complete || n <= in.received:
		in.acknowledge()
		if in.response != nil {
			p.reply(peer, in.response)
		}
	case n == in.received+1:
		in.add(packet)
	case !in.inGap:
		in.inGap = true
		in.acknowledge()
	}
}

// begin returns a new transfer if the segment starts one that is welcome.
func (p *Port) begin(peer rdma.Address, first *Packet) *transfer {
	response := first.Method&responseBit != 0
	in := &transfer{key: keyOf(peer, first.Header, response), announced: first.RMPP.Length, window: 1}
	if response {
		in.request = p.awaiting(peer, first.Header)
	}
	switch {
	case !first.RMPP.First || response && in.request == nil:
		p.counters.Unmatched++
		return nil
	case response:
		in.agent = in.request.agent
	default:
		if in.agent = p.claimant(peer, first); in.agent == nil {
			return nil
		}
	}
	in.msg = Message{Header: first.Header, Peer: peer, ClassHeader: bytes.Clone(first.ClassHeader), Segmented: true}
	least := int64(in.announced/rmppPayload) * int64(first.Class.Capacity())
	// Responses are bounded by our own requests, and a flood must not shut them out.
	if least > int64(p.cfg.MaxMessage) || len(p.inbound) >= p.cfg.Transfers && !response {
		in.stop()
		return nil
	}
	p.inbound[in.key] = in
	in.timer = time.AfterFunc(rmppPatience, func() { in.expire(false) })
	if t := in.request; t != nil {
		t.in, t.out.acked = in, t.out.count // a response proves that the request arrived
	}
	return in
}

// add takes in the next segment.
func (in *transfer) add(segment *Packet) {
	p, r, data := in.agent.port, &segment.RMPP, segment.Data
	total := uint64(in.received)*rmppPayload + uint64(r.Length)
	switch header := uint32(len(segment.ClassHeader)); {
	case r.Last && (r.Length < header || r.Length > rmppPayload || in.announced != 0 && total != uint64(in.announced)),
		!r.Last && in.announced != 0 && uint64(r.Segment)*rmppPayload >= uint64(in.announced):
		p.counters.Malformed++
		in.abort(RMPPAbort, RMPPBadLength)
		return
	case r.Last:
		data = data[:r.Length-header]
	}
	noRoom := r.Last && in.request == nil && len(in.agent.requests) == cap(in.agent.requests)
	if noRoom || len(in.msg.Data)+len(data) > p.cfg.MaxMessage || p.buffered+len(data) > p.cfg.Buffered {
		in.stop()
		return
	}
	in.msg.Data = append(in.msg.Data, data...)
	p.buffered += len(data)
	in.received, in.inGap = r.Segment, false
	if in.request != nil {
		in.request.progress()
	}
	switch {
	case r.Last:
		in.acknowledge()
		in.deliver()
	case in.received == in.window:
		in.window += rmppWindow
		in.acknowledge()
	}
}

func (in *transfer) acknowledge() {
	in.agent.port.reply(in.msg.Peer, in.msg.packet().ack(in.received, in.window))
}

func (in *transfer) deliver() {
	m, t := in.msg, in.request
	m.ClassHeader = bytes.Clone(m.ClassHeader)
	in.msg.Data, in.request, in.complete = nil, nil, true
	in.timer.Stop()
	in.timer = time.AfterFunc(rmppMemory, func() { in.expire(true) })
	if t == nil {
		in.agent.deliver(m)
		return
	}
	p := in.agent.port
	if len(p.inbound) > p.cfg.Transfers {
		in.forget()
	}
	p.release(m)
	t.finish(m, nil)
}

// release stops counting the data of a message as the port's.
func (p *Port) release(m Message) {
	if m.Segmented {
		p.buffered -= len(m.Data)
	}
}

// expire ends the transfer, unless it has left the state that the timer was for.
func (in *transfer) expire(complete bool) {
	p := in.agent.port
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.inbound[in.key] != in || in.complete != complete:
	case complete:
		in.forget()
	default:
		in.abort(RMPPAbort, RMPPTooSlow)
	}
}

func (in *transfer) stop() {
	in.agent.port.counters.Overflows++
	in.abort(RMPPStop, RMPPNoResources)
}

// abort ends the transfer and tells the sender.
func (in *transfer) abort(t RMPPType, status RMPPStatus) {
	in.agent.port.reply(in.msg.Peer, in.msg.packet().answer(t, status))
	in.fail(&AbortError{Status: status})
}

func (in *transfer) fail(err error) {
	in.forget()
	if t := in.request; t != nil {
		t.in = nil
		t.finish(Message{}, err)
	}
}

func (in *transfer) forget() {
	if p := in.agent.port; p.inbound[in.key] == in {
		delete(p.inbound, in.key)
		in.timer.Stop()
		p.release(in.msg)
	}
}
