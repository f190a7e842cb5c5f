package rdma

import "errors"

// Errors of calls. Implementations may wrap them, so test with [errors.Is].
var (
	ErrClosed       = errors.New("rdma: closed")
	ErrInvalid      = errors.New("rdma: invalid argument")
	ErrQueueFull    = errors.New("rdma: work queue is full")
	ErrNotConnected = errors.New("rdma: queue pair is not connected")
	ErrPortTaken    = errors.New("rdma: UDP port is taken")
)

// Errors that fail a queue pair, as found in completions and from [QP.Err].
var (
	// ErrFlushed ends a request whose queue pair failed for another reason.
	ErrFlushed = errors.New("rdma: request flushed from a failed queue pair")

	// ErrTimeout means that Path.Timeout passed without an answer.
	ErrTimeout = errors.New("rdma: peer does not answer")

	// ErrPeerGone means that the peer's host refused a request because its UDP
	// port is closed. Whatever had arrived before that has been delivered.
	ErrPeerGone = errors.New("rdma: peer's UDP port is closed")

	// ErrLocalAccess means that a buffer is not in the region of its LKey, or
	// lacks the right. A device that sees this early returns it from the post.
	ErrLocalAccess = errors.New("rdma: buffer is outside its memory region")

	// ErrLength means that a SEND was longer than the receive buffer.
	ErrLength = errors.New("rdma: message is longer than the receive buffer")

	// ErrRemoteAccess means that a WRITE or READ had a bad rkey, range or right.
	ErrRemoteAccess = errors.New("rdma: remote access refused")

	// ErrProtocol means that one end found the other's request or response
	// invalid, or could not carry it out.
	ErrProtocol = errors.New("rdma: invalid request or response")

	// ErrDevice is any other failure of the device.
	ErrDevice = errors.New("rdma: device failure")
)
