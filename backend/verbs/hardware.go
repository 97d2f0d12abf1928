//go:build verbs && cgo

package verbs

/*
#cgo noescape shim_post_send
#cgo nocallback shim_post_send
#cgo noescape shim_post_recv
#cgo nocallback shim_post_recv
#cgo noescape shim_poll_or_arm
#cgo nocallback shim_poll_or_arm
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"
	"unsafe"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/verbs/internal/workq"
)

// This compiles only while shim.h agrees with the Go side.
var _ = [1]struct{}{}[(unsafe.Sizeof(workq.Transfer{})^C.sizeof_struct_shim_transfer)|
	(unsafe.Offsetof(workq.Transfer{}.Flags)^unsafe.Offsetof(C.struct_shim_transfer{}.flags))|
	(workq.MaxBatch^C.SHIM_BATCH)|
	uintptr(backend.OpSend^C.SHIM_SEND)|uintptr(backend.OpSendWithInv^C.SHIM_SEND_WITH_INV)|
	uintptr(backend.OpWrite^C.SHIM_WRITE)|uintptr(backend.OpRead^C.SHIM_READ)|
	uintptr(backend.Signaled^C.SHIM_SIGNALED)|uintptr(backend.Fence^C.SHIM_FENCE)]

// A phase is how far a connection has come, which decides how to end it.
type phase uint8

const (
	phaseIdle phase = iota
	phaseConnecting
	phaseConnected
	phaseStopped
)

// hardware is a device's queue pair with its completion queue. It implements
// [workq.Device].
type hardware struct {
	conn   *conn
	domain *domain
	c      *C.struct_shim_qp
	file   pollFile // the completion channel

	mu    sync.Mutex // guards phase; the identifier and queue pair exist until phaseStopped
	phase phase

	// Only the poller uses these.
	tryPoll    func(uintptr) bool
	polled     C.int
	raw        *[workq.MaxBatch]C.struct_ibv_wc
	results    [workq.MaxBatch]workq.Result
	destroyErr error
}

func newHardware(c *conn, d *domain, depth backend.Queues) (*hardware, error) {
	h := &hardware{
		conn: c, domain: d,
		c:   &C.struct_shim_qp{max_inline: C.uint32_t(c.dev.maxInline), siw: C.bool(c.dev.siw)},
		raw: new([workq.MaxBatch]C.struct_ibv_wc),
	}
	h.tryPoll = h.pollOrArm
	// The spare slots are for drivers that free one just after its completion.
	err := pinError(shimError(C.shim_create_qp(h.c, c.id.c, d.pd, C.uint32_t(depth.Send+1), C.uint32_t(depth.Recv+1), c.dev.nextVector())))
	if err == nil {
		h.file, err = newPollFile(int(h.c.channel.fd), "completions")
	}
	if err != nil {
		h.Destroy()
		return nil, descriptorError(err)
	}
	return h, nil
}

// handshake accepts or connects.
func (h *hardware) handshake(privateData []byte, ord, ird int) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch h.phase {
	case phaseStopped:
		return backend.ErrClosed
	case phaseConnecting, phaseConnected:
		return fmt.Errorf("%w: Establish was called before", backend.ErrInvalid)
	}
	data := append([]byte(nil), privateData...) // cgo inspects the whole object that it points into
	err := shimError(C.shim_handshake(h.conn.id.c, C.bool(h.conn.accepted),
		unsafe.Pointer(unsafe.SliceData(data)), C.uint8_t(len(data)), C.uint8_t(ord), C.uint8_t(ird)))
	h.phase = phaseConnecting
	if err == nil && h.conn.accepted {
		h.phase = phaseConnected
	}
	return err
}

func (h *hardware) established() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.phase = max(h.phase, phaseConnected)
}

// notifyEstablished tells the connection manager that data has arrived, in case
// the last message of the handshake was lost.
func (h *hardware) notifyEstablished() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.phase != phaseStopped {
		C.rdma_notify(h.conn.id.c, C.IBV_EVENT_COMM_EST) // fails if it knows already
	}
}

func (h *hardware) PostSend(batch []workq.Transfer) error {
	h.conn.p.posts.Add(1)
	h.conn.p.transfers.Add(uint64(len(batch)))
	if err := shimError(C.shim_post_send(h.c, (*C.struct_shim_transfer)(unsafe.Pointer(&batch[0])), C.int(len(batch)))); err != nil {
		return fmt.Errorf("post to the send queue: %w", err)
	}
	return nil
}

func (h *hardware) PostRecv(batch []workq.Transfer) error {
	if err := shimError(C.shim_post_recv(h.c, (*C.struct_shim_transfer)(unsafe.Pointer(&batch[0])), C.int(len(batch)))); err != nil {
		return fmt.Errorf("post to the receive queue: %w", err)
	}
	return nil
}

func (h *hardware) OpenSink(addr, length uint64) (workq.Sink, error) {
	mr, err := h.domain.register(addr, length, backend.RemoteWrite)
	if err != nil {
		return workq.Sink{}, err
	}
	h.conn.p.sinks.Add(1)
	return workq.Sink{Key: workq.DeviceKey(mr.lkey), Close: func() error { return h.domain.deregister(mr) }}, nil
}

func (h *hardware) Wait() ([]workq.Result, error) {
	// The netpoller forgets earlier readiness when Read begins, so the queue is
	// polled and armed inside it.
	err := h.file.raw.Read(h.tryPoll)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, h.file.SetReadDeadline(time.Time{})
	}
	if err == nil {
		err = shimError(h.polled)
	}
	if err != nil {
		return nil, fmt.Errorf("wait for completions: %w", err)
	}
	return h.convert(h.polled), nil
}

func (h *hardware) pollOrArm(uintptr) bool {
	h.polled = C.shim_poll_or_arm(h.c, &h.raw[0], C.int(len(h.raw)))
	return h.polled != 0
}

func (h *hardware) Wake() {
	_ = h.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Destroy
}

func (h *hardware) Drain() []workq.Result {
	return h.convert(max(0, C.shim_poll(h.c, &h.raw[0], C.int(len(h.raw)))))
}

func (h *hardware) convert(n C.int) []workq.Result {
	for i := range n {
		wc := &h.raw[i]
		r := workq.Result{Tag: workq.Tag(wc.wr_id), Length: uint32(wc.byte_len), Status: status(wc.status)}
		switch {
		case r.Status == backend.StatusOK && wc.opcode == C.IBV_WC_RECV_RDMA_WITH_IMM:
			// It used up a receive without filling it.
			r.Status, r.Err = backend.StatusTransport, errors.New("the peer sent a Write with immediate data")
		case r.Status != backend.StatusOK && r.Status != backend.StatusFlushed:
			r.Err = fmt.Errorf("%s (vendor code %#x)", C.GoString(C.ibv_wc_status_str(wc.status)), wc.vendor_err)
		}
		h.results[i] = r
	}
	return h.results[:n]
}

func status(s C.enum_ibv_wc_status) backend.Status {
	switch s {
	case C.IBV_WC_SUCCESS:
		return backend.StatusOK
	case C.IBV_WC_WR_FLUSH_ERR:
		return backend.StatusFlushed
	case C.IBV_WC_LOC_PROT_ERR, C.IBV_WC_LOC_ACCESS_ERR:
		return backend.StatusLocalProtection
	case C.IBV_WC_LOC_LEN_ERR:
		return backend.StatusLocalLength
	case C.IBV_WC_REM_ACCESS_ERR, C.IBV_WC_REM_INV_REQ_ERR:
		return backend.StatusRemoteAccess
	}
	return backend.StatusTransport
}

// Stop ignores errors: they mean that the peer or the device was quicker.
func (h *hardware) Stop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.phase == phaseIdle && h.conn.accepted:
		h.conn.id.reject()
	case h.phase == phaseConnected: // any sooner, iWARP would wait for the peer
		C.rdma_disconnect(h.conn.id.c)
	}
	h.phase = phaseStopped
	// On iWARP, disconnecting only asks the send queue to drain.
	C.shim_fail_qp(h.c)
}

func (h *hardware) Destroy() {
	if h.file.File != nil {
		h.file.Close()
	}
	var err error
	if h.c.qp != nil {
		h.conn.id.detachQP()
		result, errno := C.ibv_destroy_qp(h.c.qp)
		err = releaseError(callError(result, errno))
	}
	if err == nil {
		err = releaseError(shimError(C.shim_destroy_cq(h.c)))
	}
	if err != nil {
		h.destroyErr = fmt.Errorf("destroy queue pair on %s: %w", h.conn.dev.name, err)
	}
}
