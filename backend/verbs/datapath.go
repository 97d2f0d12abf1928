//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import "unsafe"

// An ordinary call of C tells Go's scheduler that it may block. On a server that was idle,
// that wakes the runtime's monitor thread, which then looks every 20 µs for a call that
// lasts, and moves the other goroutines to another thread when it finds one. Posting and
// polling never wait for a peer or a disk, so they are made as the runtime makes its own
// calls of C: on the thread's stack, and unseen by the scheduler.

//go:linkname asmcgocall runtime.asmcgocall
//go:noescape
func asmcgocall(fn, arg unsafe.Pointer) int32

// onDataPath makes one of the calls of shim_data_path. That keeps no pointer, and calls no Go.
func (h *hardware) onDataPath(call C.enum_shim_call, items unsafe.Pointer, n int) C.int {
	args := C.struct_shim_args{q: h.c, items: items, n: C.int(n), call: call}
	return C.int(asmcgocall(C.shim_data_path, unsafe.Pointer(&args)))
}
