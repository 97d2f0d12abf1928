//go:build gssapi && cgo

package kerberos

// #include "shim.h"
import "C"

import (
	"errors"
	"runtime"
	"sync"
)

// longMessage is the length from which a message is bulk data, and no longer a header or the
// arguments of a small call.
const longMessage = 16 << 10

var errNoCopy = errors.New("kerberos: cannot copy the context")

// copies lends out copies of one established context. MIT's context serves one thread at a time,
// so with only one, a user's calls would share a core, and each header would wait behind them.
//
// The copies have the same keys. Each numbers its tokens by itself, which does no harm: RFC 2203
// (5.2.2) turns the checks of those numbers off, and Kerberos derives no nonce from them.
type copies struct {
	exported []byte
	// Semaphores. Short and long messages can each use every core, and never wait for each other.
	short, long chan struct{}

	mu   sync.Mutex
	idle []C.gss_ctx_id_t // made when first needed
}

func newCopies(exported []byte) *copies {
	cores := runtime.GOMAXPROCS(0)
	return &copies{exported: exported, short: make(chan struct{}, cores), long: make(chan struct{}, cores)}
}

func (c *copies) semaphore(size int) chan struct{} {
	if size >= longMessage {
		return c.long
	}
	return c.short
}

// get returns a copy for a message of size bytes. The caller hands it to put with the same size.
func (c *copies) get(size int) (C.gss_ctx_id_t, error) {
	c.semaphore(size) <- struct{}{}
	var context C.gss_ctx_id_t
	c.mu.Lock()
	if last := len(c.idle) - 1; last >= 0 {
		context, c.idle = c.idle[last], c.idle[:last]
	}
	c.mu.Unlock()
	if context == nil {
		context = C.shim_import(pointer(c.exported), C.size_t(len(c.exported)))
	}
	if context == nil {
		<-c.semaphore(size)
		return nil, errNoCopy
	}
	return context, nil
}

func (c *copies) put(context C.gss_ctx_id_t, size int) {
	c.mu.Lock()
	c.idle = append(c.idle, context)
	c.mu.Unlock()
	<-c.semaphore(size)
}

// close frees the copies, of which none is on loan, and erases the keys.
func (c *copies) close() {
	for _, context := range c.idle {
		C.shim_delete(context)
	}
	c.idle = nil
	clear(c.exported)
}
