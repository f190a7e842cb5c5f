package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/smcnet/smcnet/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestHTTP1(t *testing.T) {
	exampletest.Case{
		Server: []string{"server", "127.0.0.1:0"},
		Client: []string{"client", "http://ADDRESS/"},
		Output: "hello over HTTP/1.1\n",
	}.Run(t)
}

func TestHTTP2OverTLS(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	cert, key := writePEM(t, "CERTIFICATE", certDER), writePEM(t, "PRIVATE KEY", keyDER)

	exampletest.Case{
		Server: []string{"server", "127.0.0.1:0", cert, key},
		Client: []string{"client", "https://ADDRESS/", cert},
		Output: "hello over HTTP/2.0\n",
	}.Run(t)
}

func writePEM(t *testing.T, kind string, der []byte) (path string) {
	path = filepath.Join(t.TempDir(), "pem")
	require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return path
}
