//go:build linux && amd64

package tee

import (
	"fmt"
	"os"
	"unsafe"

	sev "github.com/google/go-sev-guest/client/linuxabi"
	tdx "github.com/google/go-tdx-guest/client/linuxabi"
	"golang.org/x/sys/unix"
)

type ioctl func(device string, request uintptr, argument unsafe.Pointer) error

func deviceIoctl(device string, request uintptr, argument unsafe.Pointer) error {
	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(argument)); errno != 0 {
		return &os.PathError{Op: "ioctl", Path: device, Err: errno}
	}
	return nil
}

// snpViaDevice offers all the room for certificates that the driver allows, so
// that one request is enough.
func (k Kernel) snpViaDevice(reportData [64]byte) (r, certificates []byte, err error) {
	const room = 16 << 10
	certificates = make([]byte, room)
	request := &sev.SnpExtendedReportReqABI{
		Data: sev.SnpReportReqABI{ReportData: reportData}, CertsAddress: unsafe.Pointer(&certificates[0]), CertsLength: room,
	}
	response := new(sev.SnpReportRespABI)
	call := &sev.SnpUserGuestRequestABI{GuestMsgVersion: 1, ReqData: unsafe.Pointer(request), RespData: unsafe.Pointer(response)}
	if err := k.ioctl(snpDevice, sev.IocSnpGetExtendedReport, unsafe.Pointer(call)); err != nil {
		return nil, nil, fmt.Errorf("%w (firmware and VMM status %#x)", err, call.FwErr)
	}
	if response.Status != 0 {
		return nil, nil, fmt.Errorf("the secure processor refused the request with status %#x", response.Status)
	}
	// A table starts with the GUID of its first entry.
	if [16]byte(certificates) == [16]byte{} {
		certificates = nil
	}
	return response.Data[:min(response.ReportSize, sev.SnpReportRespReportSize)], certificates, nil
}

func (k Kernel) tdReport(reportData [64]byte) ([]byte, error) {
	request := &tdx.TdxReportReq{ReportData: reportData}
	return request.TdReport[:], k.ioctl(tdxDevice, tdx.IocTdxGetReport, unsafe.Pointer(request))
}

// tdxViaDevice uses the ioctl that vendors' kernels had before configfs-tsm.
func (k Kernel) tdxViaDevice(reportData [64]byte) ([]byte, error) {
	r, err := k.tdReport(reportData)
	if err != nil {
		return nil, err
	}
	buffer := &tdx.TdxQuoteHdr{Version: 1, InLen: tdx.TdReportSize}
	copy(buffer.Data[:], r)
	call := &tdx.TdxQuoteReqABI{Buffer: unsafe.Pointer(buffer), Length: tdx.ReqBufSize}
	if err := k.ioctl(tdxDevice, tdx.IocTdxGetQuote, unsafe.Pointer(call)); err != nil {
		return nil, err
	}
	// Both fields are the host's.
	if buffer.Status != tdx.GetQuoteSuccess || buffer.OutLen > tdx.ReqBufSize {
		return nil, fmt.Errorf("the host answered with status %#x and %d bytes", buffer.Status, buffer.OutLen)
	}
	return buffer.Data[:buffer.OutLen], nil
}
