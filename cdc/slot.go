package cdc

import (
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// The layout of a [Slot], in bytes.
const (
	SlotLen        = 32
	ProducerOffset = 8
	ConsumerOffset = 16
)

// A Slot is the SMC-D form: 32 bytes at the head of a ring, which the peer
// overwrites. It is in host byte order, since both ends share a machine.
//
// Each word is atomic but the pair is not. The flags travel in the consumer
// word, so it is stored last and loaded first: the other way round, a close
// flag could be seen with a stale producer cursor and cut the stream short.
type Slot struct {
	header   [8]byte
	producer atomic.Uint64
	consumer atomic.Uint64
	_        [8]byte
}

// Reset gives the slot its state at the start of a connection.
func (s *Slot) Reset() {
	s.header = [8]byte{Type}
	s.Store(0, 0)
}

// Store replaces both words.
func (s *Slot) Store(producer, consumer Word) {
	s.producer.Store(uint64(producer))
	s.consumer.Store(uint64(consumer))
}

// Load returns both words. The producer word is at least as new as the flags.
func (s *Slot) Load() (producer, consumer Word) {
	consumer = Word(s.consumer.Load())
	return Word(s.producer.Load()), consumer
}

// A Word is eight bytes of a [Slot]: a wrap count, an offset and, in the
// consumer word, the two flag bytes.
type Word uint64

// MakeWord packs a cursor and flags.
func MakeWord(c Cursor, f Flags) Word {
	if cpu.IsBigEndian {
		return Word(c.Wrap)<<48 | Word(c.Offset)<<16 | Word(f)
	}
	return Word(c.Wrap) | Word(c.Offset)<<16 | Word(bits.ReverseBytes16(uint16(f)))<<48
}

// Cursor returns the word's cursor.
func (w Word) Cursor() Cursor {
	if cpu.IsBigEndian {
		return Cursor{uint16(w >> 48), uint32(w >> 16)}
	}
	return Cursor{uint16(w), uint32(w >> 16)}
}

// Flags returns the word's flags.
func (w Word) Flags() Flags {
	if cpu.IsBigEndian {
		return Flags(w)
	}
	return Flags(bits.ReverseBytes16(uint16(w >> 48)))
}
