package pnet

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseID(t *testing.T) {
	for text, want := range map[string]string{"NET1": "NET1", " net1\n": "NET1", "0123456789abcdef": "0123456789ABCDEF"} {
		id, err := ParseID(text)
		require.NoError(t, err)
		require.Equal(t, want, id)
	}
	for _, text := range []string{"", " ", "NET 1", "NET-1", "nét", "ſ", "A\x00", "0123456789abcdefg", strings.Repeat("x", 1<<20)} {
		_, err := ParseID(text)
		require.ErrorContains(t, err, "1 to 16 letters or digits")
		require.Less(t, len(err.Error()), 200)
	}
}

func TestParseList(t *testing.T) {
	for _, text := range []string{
		"eth0=NET1,Eth1.5=NET2",
		" eth0 = net1 , Eth1.5 = Net2, ",
		"eth0=NET1 Eth1.5=NET2",
		"eth0=NET1;\r\n\nEth1.5=NET2;eth0=net1",
	} {
		ids, err := ParseList(text)
		require.NoError(t, err, text)
		require.Equal(t, map[string]string{"eth0": "NET1", "Eth1.5": "NET2"}, ids)
	}
	for text, want := range map[string]string{
		"eth0":               "not interface=PNETID",
		"eth0:NET1":          "not interface=PNETID",
		"eth0=":              "not interface=PNETID",
		"=NET1":              "not interface=PNETID",
		"eth0= eth1=NET1":    "not interface=PNETID",
		"eth0=NET_1":         "not a PNET-ID",
		"eth0:1=NET1":        "not an interface name",
		"a234567890123456=A": "not an interface name",
		"eth0=A,eth0=B":      "both A and B",
	} {
		_, err := ParseList(text)
		require.ErrorContains(t, err, want, text)
	}
}

func FuzzParseList(f *testing.F) {
	f.Add("eth0 = net1; lo=TEST")
	f.Fuzz(func(t *testing.T, text string) {
		ids, err := ParseList(text)
		if err != nil {
			return
		}
		var again strings.Builder
		for name, id := range ids {
			again.WriteString(name + "=" + id + ",")
		}
		same, err := ParseList(again.String())
		require.NoError(t, err)
		require.Equal(t, ids, same)
	})
}
