// Command raw is an init that moves bytes over a guest's link and does nothing with
// them. Each stream starts with a letter and a size, and ends with one byte from here.
package main

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/crypto/chacha20poly1305"

	"github.com/cloister/cloister/guest/wire"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func main() {
	_ = syscall.Mount("devtmpfs", "/dev", "devtmpfs", 0, "")
	var ports []string
	for ; len(ports) == 0; time.Sleep(10 * time.Millisecond) {
		ports, _ = filepath.Glob("/dev/vport*p1")
	}
	link := must(os.OpenFile(ports[0], os.O_RDWR, 0))
	must(0, wire.NewConn(link).Send(&wire.Ready{Version: wire.Version}))
	must(0, binary.Read(link, binary.BigEndian, new(wire.Start)))
	for mux := must(wire.Multiplex(link, false)); ; {
		serve(must(mux.Accept()))
	}
}

func serve(conn net.Conn) {
	var request struct {
		Kind byte
		Size int64
	}
	must(0, binary.Read(conn, binary.BigEndian, &request))
	const chunk, record = 64 << 10, 16 << 10 // TLS's largest
	buf, hash := make([]byte, chunk), sha256.New()
	ciphers := map[byte]cipher.AEAD{'a': must(cipher.NewGCM(must(aes.NewCipher(buf[:16])))), 'c': must(chacha20poly1305.New(buf[:32]))}
	for range request.Size / chunk {
		switch request.Kind {
		case 'i':
			must(io.ReadFull(conn, buf))
		case 'o':
			must(conn.Write(buf))
		case 'h':
			hash.Write(buf)
		default:
			for range chunk / record {
				ciphers[request.Kind].Seal(buf[:0], buf[chunk-12:], buf[:record], nil)
			}
		}
	}
	must(conn.Write(buf[:1]))
}
