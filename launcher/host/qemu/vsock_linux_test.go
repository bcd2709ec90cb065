package qemu

import (
	"io"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/mdlayher/vsock"
)

func TestOnlyTheGuestGetsTheVsockLink(t *testing.T) {
	if os.Getenv("CLOISTER_TEST_VSOCK") == "" {
		t.Skip(`needs vsock: "make test-kvm" runs it`)
	}
	l, err := vsockLink()
	if err != nil {
		t.Fatal(err)
	}
	defer l.close()
	number, _ := strconv.ParseUint(regexp.MustCompile(`guest-cid=(\d+)`).FindStringSubmatch(l.args("")[1])[1], 10, 32)
	cid := uint32(number)

	// The claim stands even if QEMU, with its copy of the device, is gone.
	_ = l.file.Close()
	other, err := os.OpenFile("/dev/vhost-vsock", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = other.Close() }()
	if setGuestCID(other, cid) == nil {
		t.Error("another VM got the CID")
	}
	if listener, err := vsock.ListenContextID(vsock.Host, cid, nil); err == nil {
		t.Error("another process got the port", listener.Close())
	}

	gone, accepted := make(chan struct{}), make(chan bool)
	go func() {
		conn, _ := l.connect(gone)
		if conn != nil {
			_ = conn.Close()
		}
		accepted <- conn != nil
	}()
	local, err := vsock.Dial(vsock.Local, cid, nil)
	if err != nil {
		t.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, local) // until the other end hangs up
	_ = local.Close()
	if close(gone); <-accepted {
		t.Error("a local process was taken for the guest")
	}
	if err := setGuestCID(other, cid); err != nil {
		t.Errorf("the CID was not given back: %v", err)
	}
}
