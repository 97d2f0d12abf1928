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
	"unsafe"
)

// asyncEvents is the reader of a device's asynchronous events.
type asyncEvents struct {
	file pollFile
	done chan struct{}

	mu     sync.Mutex
	owners map[C.uintptr_t]*queuePair // by the addresses of both its queues
}

func (d *device) startEvents(p *Provider) (err error) {
	if d.file, err = newPollFile(int(d.context.async_fd), "events of "+d.name); err != nil {
		return err
	}
	d.done, d.owners = make(chan struct{}), make(map[C.uintptr_t]*queuePair)
	go d.readEvents(p)
	return nil
}

func (d *device) stopEvents() {
	d.file.Close()
	<-d.done
}

func (qp *queuePair) objects() [2]C.uintptr_t {
	return [2]C.uintptr_t{C.uintptr_t(uintptr(unsafe.Pointer(qp.hw.c.qp))), C.uintptr_t(uintptr(unsafe.Pointer(qp.hw.c.cq)))}
}

func (d *device) watch(qp *queuePair) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, object := range qp.objects() {
		d.owners[object] = qp
	}
}

func (d *device) unwatch(qp *queuePair) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, object := range qp.objects() {
		if d.owners[object] == qp { // else the address is in use again
			delete(d.owners, object)
		}
	}
}

func (d *device) readEvents(p *Provider) {
	defer close(d.done)
	for {
		var raw C.struct_ibv_async_event
		err := d.file.await(func() error {
			result, errno := C.ibv_get_async_event(d.context, &raw)
			return callError(result, errno)
		})
		if err != nil {
			if !errors.Is(err, os.ErrClosed) {
				d.endAll(fmt.Errorf("read events of %s: %w", d.name, err))
			}
			return
		}
		// The object cannot be destroyed until the event is acknowledged.
		event := C.shim_describe(&raw)
		d.mu.Lock()
		qp := d.owners[event.object]
		d.mu.Unlock()
		C.ibv_ack_async_event(&raw)

		what := C.GoString(C.ibv_event_type_str(event.kind))
		switch {
		case qp != nil:
			qp.handleEvent(event.kind, what)
		case event.kind == C.IBV_EVENT_DEVICE_FATAL:
			p.log.Log(slog.LevelError, netip.Addr{}, "RDMA device has failed or is being removed", slog.String("device", d.name))
			d.endAll(fmt.Errorf("%s: %s", d.name, what))
		case event.object == 0:
			p.log.Log(slog.LevelInfo, netip.Addr{}, "RDMA device event", slog.String("device", d.name), slog.String("event", what))
		}
	}
}

func (qp *queuePair) handleEvent(kind C.enum_ibv_event_type, what string) {
	switch kind {
	case C.IBV_EVENT_COMM_EST:
		qp.hw.notifyEstablished()
	case C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_QP_REQ_ERR, C.IBV_EVENT_QP_ACCESS_ERR, C.IBV_EVENT_CQ_ERR:
		qp.End(fmt.Errorf("%s: %s", qp.conn.dev.name, what))
	}
}

func (d *device) endAll(cause error) {
	d.mu.Lock()
	all := slices.Collect(maps.Values(d.owners))
	d.mu.Unlock()
	for _, qp := range all {
		qp.End(cause)
	}
}
