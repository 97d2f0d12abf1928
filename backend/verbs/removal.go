//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// presenceInterval is the time between checks that a device still exists.
	presenceInterval = 2 * time.Second
	// vacateInterval paces the wait for a removed device's connections to close.
	vacateInterval = 100 * time.Millisecond
)

// A deviceMonitor closes a device that is being removed.
//
// librdmacm opens a device at first use, and closes it only when it meets a new
// one. Where a driver cannot revoke an open device (rdma_rxe and siw among them)
// the kernel waits for that close without end, and may hold back its removal
// events until then. So the monitor also watches sysfs, ends what uses the
// device, and closes the library's descriptors.
type deviceMonitor struct {
	p       *Provider
	context *C.struct_ibv_context
	name    string
	path    string      // in sysfs; it goes when the removal begins
	entry   fs.FileInfo // of path, or nil without sysfs

	// p.monitorsMu guards these.
	id    *cmID // keeps the library from freeing context; nil once done
	timer *time.Timer
	gone  bool
}

// watchRemoval makes sure that the device which id is bound to, if any, has a monitor.
// It refuses a device that is being removed: that still carries connections, and
// clients which reconnect at once would keep it open.
func (p *Provider) watchRemoval(id *cmID) error {
	context := id.c.verbs
	if context == nil {
		return nil
	}
	id.setContext(context)
	p.monitorsMu.Lock()
	defer p.monitorsMu.Unlock()
	switch m := p.monitors[context]; {
	case m == nil:
		p.addMonitor(context, addrPort(C.rdma_get_local_addr(id.c)).Addr())
	case m.gone:
		return errDeviceRemoved
	}
	return nil
}

// addMonitor may fail, and then the device's next use tries again.
func (p *Provider) addMonitor(context *C.struct_ibv_context, local netip.Addr) {
	m := &deviceMonitor{
		p: p, context: context,
		name: C.GoString(C.ibv_get_device_name(context.device)),
		path: C.GoString(&context.device.dev_path[0]),
	}
	sa, err := sockaddr(netip.AddrPortFrom(local, 0))
	if err != nil {
		return
	}
	own, err := p.cm.newID(m)
	if err != nil {
		return
	}
	if C.rdma_bind_addr(own.c, sa) != 0 || own.c.verbs != context {
		own.destroy()
		return
	}
	m.entry, _ = os.Stat(m.path)
	m.id, m.timer = own, time.AfterFunc(presenceInterval, func() { m.check(false) })
	p.monitors[context] = m
}

func (m *deviceMonitor) handle(_ *cmID, event cmEvent) {
	if event.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL {
		m.check(true)
	}
}

func (m *deviceMonitor) check(removed bool) {
	// Handlers take locks under which watchRemoval is called.
	for id, h := range m.users(removed) {
		h.handle(id, cmEvent{kind: C.RDMA_CM_EVENT_DEVICE_REMOVAL})
	}
	m.p.monitorsMu.Lock()
	defer m.p.monitorsMu.Unlock()
	switch {
	case m.id == nil:
	case !m.gone:
		m.timer.Reset(presenceInterval)
	case !closeUnused(m.context):
		m.timer.Reset(vacateInterval)
	default:
		m.finish()
	}
}

// users returns what is bound to the device, once that is gone.
func (m *deviceMonitor) users(removed bool) map[*cmID]handler {
	m.p.monitorsMu.Lock()
	defer m.p.monitorsMu.Unlock()
	if m.id == nil || !m.gone && !removed && m.present() {
		return nil
	}
	if !m.gone {
		m.gone = true
		m.p.log.Log(slog.LevelWarn, netip.Addr{}, "RDMA device was removed", slog.String("device", m.name))
	}
	return m.p.cm.boundTo(m.context)
}

func (m *deviceMonitor) present() bool {
	if m.entry == nil {
		return true
	}
	now, err := os.Stat(m.path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	return os.SameFile(now, m.entry)
}

func (m *deviceMonitor) providerClosed() {
	m.p.monitorsMu.Lock()
	defer m.p.monitorsMu.Unlock()
	if m.id != nil {
		m.finish()
	}
}

func (m *deviceMonitor) finish() {
	m.timer.Stop()
	delete(m.p.monitors, m.context)
	m.id.destroy()
	m.id = nil
}

// closeUnused closes a device unless a connection has it. The descriptors'
// numbers stay taken, since the library will close them too; until then every
// command on them fails.
func closeUnused(context *C.struct_ibv_context) bool {
	openDevices.Lock()
	defer openDevices.Unlock()
	if openDevices.byContext[context] != nil {
		return false
	}
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(null)
	return unix.Dup3(null, int(context.cmd_fd), unix.O_CLOEXEC) == nil &&
		unix.Dup3(null, int(context.async_fd), unix.O_CLOEXEC) == nil
}
