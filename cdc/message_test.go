package cdc

import (
	"encoding/binary"
	"encoding/hex"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

var (
	golden, _ = hex.DecodeString("fe2c" + "0102" + "03040506" + "0000" + "0708" + "090a0b0c" +
		"0000" + "0d0e" + "0f101112" + "80c0" + strings.Repeat("00", 18))
	goldenMessage = Message{0x0102, 0x03040506, Cursor{0x0708, 0x090a0b0c}, Cursor{0x0d0e, 0x0f101112}, WriteBlocked | DoneWriting | ConnClosed}
)

func TestMessage(t *testing.T) {
	require.Equal(t, golden, goldenMessage.Append(nil))
	m, err := Parse(golden)
	require.NoError(t, err)
	require.Equal(t, goldenMessage, m)
	require.Equal(t, "80:c0", m.Flags.String())

	for n := range golden {
		_, err := Parse(golden[:n])
		require.ErrorIs(t, err, ErrMalformed, "%d bytes", n)
	}
	for _, i := range []int{0, 1} {
		wrong := goldenMessage.Append(nil)
		wrong[i]++
		_, err := Parse(wrong)
		require.ErrorIs(t, err, ErrMalformed)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(golden)
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := Parse(b); err == nil {
			again, err := Parse(m.Append(nil))
			require.NoError(t, err)
			require.Equal(t, m, again)
		}
	})
}

func TestSeqWraps(t *testing.T) {
	require.True(t, Seq(65535).Before(0))
	require.False(t, Seq(0).Before(65535))
	require.False(t, Seq(5).Before(5))
}

func TestSlotHasLinuxLayout(t *testing.T) {
	m := goldenMessage
	want := [SlotLen]byte{0: Type, 22: 0x80, 23: 0xc0}
	binary.NativeEndian.PutUint16(want[8:], m.Producer.Wrap)
	binary.NativeEndian.PutUint32(want[10:], m.Producer.Offset)
	binary.NativeEndian.PutUint16(want[16:], m.Consumer.Wrap)
	binary.NativeEndian.PutUint32(want[18:], m.Consumer.Offset)

	var slot Slot
	slot.Reset()
	slot.Store(MakeWord(m.Producer, 0), MakeWord(m.Consumer, m.Flags))
	require.EqualValues(t, SlotLen, unsafe.Sizeof(slot))
	require.Equal(t, want, *(*[SlotLen]byte)(unsafe.Pointer(&slot)))

	producer, consumer := slot.Load()
	require.Equal(t, m.Producer, producer.Cursor())
	require.Equal(t, m.Consumer, consumer.Cursor())
	require.Equal(t, m.Flags, consumer.Flags())
}
