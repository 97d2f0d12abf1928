// Package prefetch asks the CPU for memory that is about to be used.
//
// With hundreds of busy connections, each one's memory has left the cache by its next
// turn. Every lock waits for the stores before it, so those misses would come one after
// the other. Asked for together, they overlap. A request has no other effect: it may
// name memory that others use, or that is gone.
package prefetch

import "unsafe"

// headSize covers the headers of a message, or all of a small one.
const headSize = 192

// Head asks for the start of a buffer.
func Head(b []byte) { lines(unsafe.Pointer(unsafe.SliceData(b)), uintptr(min(len(b), headSize))) }

// Value asks for *p.
func Value[T any](p *T) { lines(unsafe.Pointer(p), unsafe.Sizeof(*p)) }

// Room asks for the first n elements that s has room for.
func Room[T any](s []T, n int) {
	p := unsafe.SliceData(s)
	lines(unsafe.Pointer(p), uintptr(min(n, cap(s)))*unsafe.Sizeof(*p))
}
