package nlm

import (
	"fmt"
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// BenchmarkOneMore has a client take and free a lock over loopback, with 20 held
// on each file. It goes round all the files, so little stays in the CPU's caches.
func BenchmarkOneMore(b *testing.B) {
	const perFile = 20
	for _, held := range []int{1000, 100_000} {
		b.Run(fmt.Sprint("held=", held), func(b *testing.B) {
			w := newWorld(b, trusting)
			p := w.process(0, oncrpc.TCP)
			p.length = 1
			handles := make([]string, held/perFile)
			for i := range handles {
				handles[i] = w.create(fmt.Sprint(i), 0o666)
				for j := range uint64(perFile) {
					p.handle, p.offset = handles[i], 2*j
					p.do(procLock, granted)
				}
			}
			p.offset = 100
			for i := 0; b.Loop(); i++ {
				p.handle = handles[i%len(handles)]
				p.do(procLock, granted)
				p.do(procUnlock, granted)
			}
			if n := w.table.Stats().Held; n != held {
				b.Fatalf("%d locks are held", n)
			}
		})
	}
}
