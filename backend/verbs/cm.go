//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// A manager is a librdmacm event channel and the goroutine that reads it.
//
// Destroying an identifier waits until its events are acknowledged, so each
// event is copied and acknowledged before its handler runs.
type manager struct {
	log     *lograte.Logger
	file    pollFile
	done    chan struct{} // the goroutine has returned
	closing sync.Once

	// mu guards the rest. It is held while an event is fetched, since the
	// library then works on the queue pair of the event's identifier.
	mu      sync.Mutex
	channel *C.struct_rdma_event_channel
	ids     map[*C.struct_rdma_cm_id]*cmID
	users   int // identifiers, and one until close; the last destroys channel
	closed  bool
}

// A handler owns an identifier.
type handler interface {
	// handle runs on the manager's goroutine, or a deviceMonitor's for a removal, which
	// may be repeated. It must not wait for a peer.
	handle(*cmID, cmEvent)
	// providerClosed says that no more events will come.
	providerClosed()
}

type cmEvent struct {
	kind        C.enum_rdma_cm_event_type
	status      int
	privateData []byte
	// These are in our terms: how many Reads the peer serves, and issues.
	initiatorDepth, responderResources int
	// request is the new identifier of a connection request, without a handler.
	request *cmID
}

// A cmID is a librdmacm identifier: a listener, or one end of a connection.
type cmID struct {
	cm *manager
	c  *C.struct_rdma_cm_id

	// cm.mu guards these.
	handler handler
	context *C.struct_ibv_context // the device, once it is bound to one
}

func newManager(log *lograte.Logger) (*manager, error) {
	channel, errno := C.rdma_create_event_channel()
	if channel == nil {
		if errors.Is(errno, unix.ENODEV) || errors.Is(errno, unix.ENOENT) {
			return nil, fmt.Errorf("%w: cannot open /dev/infiniband/rdma_cm (load the module rdma_ucm, and check who may open it)", backend.ErrNoDevice)
		}
		return nil, fmt.Errorf("open /dev/infiniband/rdma_cm: %w", orEIO(errno))
	}
	file, err := newPollFile(int(channel.fd), "connection events")
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	m := &manager{
		log: log, file: file, done: make(chan struct{}),
		channel: channel, ids: make(map[*C.struct_rdma_cm_id]*cmID), users: 1,
	}
	go m.run()
	return m, nil
}

func (m *manager) run() {
	defer close(m.done)
	for {
		var id *cmID
		var h handler
		var event cmEvent
		err := m.file.await(func() (err error) {
			id, h, event, err = m.fetch()
			return err
		})
		switch {
		case errors.Is(err, os.ErrClosed):
			return
		case err != nil:
			// The library is short of memory, or could not open a device.
			m.log.Log(slog.LevelError, netip.Addr{}, "cannot read RDMA connection events", slog.String("reason", err.Error()))
			time.Sleep(100 * time.Millisecond)
		case h != nil:
			h.handle(id, event)
		case event.request != nil:
			event.request.reject()
			event.request.destroy()
		}
	}
}

func (m *manager) fetch() (id *cmID, h handler, event cmEvent, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var raw *C.struct_rdma_cm_event
	result, errno := C.rdma_get_cm_event(m.channel, &raw) //nolint:gocritic // about the code that cgo generates
	if result != 0 {
		return nil, nil, event, orEIO(errno)
	}
	defer C.rdma_ack_cm_event(raw)

	param := (*C.struct_rdma_conn_param)(unsafe.Pointer(&raw.param))
	event = cmEvent{
		kind: raw.event, status: int(raw.status),
		initiatorDepth: int(param.initiator_depth), responderResources: int(param.responder_resources),
	}
	if param.private_data != nil && param.private_data_len > 0 {
		event.privateData = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	id = m.ids[raw.id]
	if raw.event == C.RDMA_CM_EVENT_CONNECT_REQUEST {
		id, event.request = m.ids[raw.listen_id], m.add(raw.id, nil)
	}
	if id != nil {
		h = id.handler
	}
	return id, h, event, nil
}

func (m *manager) newID(h handler) (*cmID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil, errProviderClosed
	}
	var c *C.struct_rdma_cm_id
	if result, errno := C.rdma_create_id(m.channel, &c, nil, C.RDMA_PS_TCP); result != 0 { //nolint:gocritic // about the code that cgo generates
		return nil, fmt.Errorf("create connection identifier: %w", orEIO(errno))
	}
	return m.add(c, h), nil
}

func (m *manager) add(c *C.struct_rdma_cm_id, h handler) *cmID {
	id := &cmID{cm: m, c: c, handler: h}
	m.ids[c] = id
	m.users++
	return id
}

func (m *manager) release() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users--; m.users == 0 {
		C.rdma_destroy_event_channel(m.channel)
	}
}

func (m *manager) close() {
	m.closing.Do(func() {
		m.file.Close()
		<-m.done
		m.mu.Lock()
		m.closed = true
		ids := slices.Collect(maps.Values(m.ids))
		m.mu.Unlock()
		for _, id := range ids {
			id.handler.providerClosed()
		}
		m.release()
	})
}

func (id *cmID) setHandler(h handler) {
	id.cm.mu.Lock()
	defer id.cm.mu.Unlock()
	id.handler = h
}

func (id *cmID) setContext(context *C.struct_ibv_context) {
	id.cm.mu.Lock()
	defer id.cm.mu.Unlock()
	id.context = context
}

// boundTo returns the listeners and connections of a device.
func (m *manager) boundTo(context *C.struct_ibv_context) map[*cmID]handler {
	m.mu.Lock()
	defer m.mu.Unlock()
	bound := make(map[*cmID]handler)
	for _, id := range m.ids {
		if id.context == context && id.handler != nil {
			bound[id] = id.handler
		}
	}
	return bound
}

func setOption[T C.int | C.uint8_t](id *cmID, name C.int, value T) error {
	result, errno := C.rdma_set_option(id.c, C.RDMA_OPTION_ID, name, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))) //nolint:gocritic // about the code that cgo generates
	return callError(result, errno)
}

// reject fails only if the peer has already given up.
func (id *cmID) reject() { C.rdma_reject(id.c, nil, 0) }

// detachQP keeps the library away from a queue pair that is to be destroyed.
func (id *cmID) detachQP() {
	id.cm.mu.Lock()
	defer id.cm.mu.Unlock()
	id.c.qp = nil
}

func (id *cmID) destroy() {
	id.cm.mu.Lock()
	delete(id.cm.ids, id.c)
	id.cm.mu.Unlock()
	C.rdma_destroy_id(id.c)
	id.cm.release()
}

// rejectNoListener is InfiniBand's reject reason "invalid service ID".
const rejectNoListener = 8

// failure returns the error that an event stands for, if any.
func (e cmEvent) failure() error {
	var errno error = unix.Errno(max(e.status, -e.status))
	switch e.kind {
	case C.RDMA_CM_EVENT_REJECTED:
		if e.status == rejectNoListener || e.status == -int(unix.ECONNREFUSED) {
			return fmt.Errorf("%w: %w", backend.ErrRejected, unix.ECONNREFUSED)
		}
		return backend.ErrRejected
	case C.RDMA_CM_EVENT_ADDR_ERROR:
		return fmt.Errorf("resolve address: %w", deviceError(errno))
	case C.RDMA_CM_EVENT_ROUTE_ERROR:
		return fmt.Errorf("resolve route: %w", errno)
	case C.RDMA_CM_EVENT_UNREACHABLE:
		return fmt.Errorf("peer does not answer: %w", errno)
	case C.RDMA_CM_EVENT_CONNECT_ERROR:
		return fmt.Errorf("handshake: %w", errno)
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return errDeviceRemoved
	}
	return nil
}
