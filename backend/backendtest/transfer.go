package backendtest

import (
	"bytes"
	"os"
	"sync"
	"unsafe"

	"github.com/nfsrdma/nfsrdma/backend"
)

// sizes lie around the usual limits of inline data, packets, pages and frames.
var sizes = []int{1, 3, 4, 61, 80, 81, 1023, 1024, 1429, 4095, 4096, 4097, 65537, largest}

const (
	largest = 1 << 20
	// margin is left around a transfer. It also misaligns it.
	margin = 13
)

// wantPlaced requires m to hold data at margin, between zeros, and clears it.
func (f fabric) wantPlaced(m *backend.Memory, data []byte) {
	f.Helper()
	want := make([]byte, margin+len(data)+margin)
	copy(want[margin:], data)
	f.wantBytes("placed data", m.Bytes[:len(want)], want)
	clear(m.Bytes[:len(want)])
}

func testMemory(f fabric) {
	server, _ := f.pair()
	domain := server.qp.Domain()
	for _, access := range []backend.Access{0, backend.LocalWrite, backend.RemoteRead, remote} {
		for _, size := range []int{1, 5000} {
			m := server.alloc(size, access)
			f.wantBytes("new memory", m.Bytes, make([]byte, size))
			if uintptr(unsafe.Pointer(&m.Bytes[0]))%uintptr(os.Getpagesize()) != 0 {
				f.Errorf("memory at %p is not page-aligned", m.Bytes)
			}
			if m.LKey == 0 || (m.RKey != 0) != access.Remote() {
				f.Errorf("access %#x gives LKey %#x and RKey %#x", access, m.LKey, m.RKey)
			}
			fill(m.Bytes, 1)
			f.must(domain.Free(*m))
			f.wantErr("second Free", domain.Free(*m), backend.ErrInvalid)
		}
	}
	_, err := domain.Alloc(0, backend.LocalWrite)
	f.wantErr("Alloc of nothing", err, backend.ErrInvalid)
	_, err = domain.Alloc(8, backend.RemoteWrite)
	f.wantErr("Alloc with RemoteWrite alone", err, backend.ErrInvalid)

	key := server.region()
	if other := server.region(); key == 0 || other.Index() == key.Index() {
		f.Errorf("regions have keys %#x and %#x", key, other)
	}
	f.must(domain.FreeRegion(key.Next()))
	f.wantErr("second FreeRegion", domain.FreeRegion(key), backend.ErrInvalid)
}

func testSendRecv(f fabric) {
	server, client := f.pair()
	for _, ends := range [][2]*end{{client, server}, {server, client}} {
		from, to := ends[0], ends[1]
		src, dst := from.filled(largest+len(sizes), 0, 1), to.alloc(largest+2*margin, backend.LocalWrite)
		for i, size := range sizes {
			to.recv(i, dst.Span(margin, largest))
			from.do(send(i, src.Span(i, size)))
			to.wantRecv(i, size)
			f.wantPlaced(dst, src.Bytes[i:][:size])
		}

		// A batch fills the receives in order.
		var sends []backend.WorkRequest
		var recvs []backend.RecvRequest
		for i := range roomy.Recv {
			sends = append(sends, send(i, src.Span(100*i, i+1)))
			recvs = append(recvs, backend.RecvRequest{ID: backend.RequestID(i), Local: dst.Span(100*i, 100)})
		}
		_, err := to.qp.PostRecv(recvs)
		f.must(err)
		from.do(sends...)
		for i := range recvs {
			to.wantRecv(i, i+1)
			f.wantBytes("message", dst.Bytes[100*i:][:i+1], src.Bytes[100*i:][:i+1])
		}
	}
	server.wantQuiet()
	client.wantQuiet()
}

// The server's reply: an unsignalled Write, then a Send.
func testWrite(f fabric) {
	server, client := f.pair()
	src, dst := server.alloc(largest, 0), client.alloc(largest+2*margin, remote)
	inbox := client.alloc(8, backend.LocalWrite)
	for i, size := range sizes {
		want := bytes.Clone(fill(src.Bytes[:size], i))
		client.recv(i, inbox.Span(0, 8))
		server.do(unsignalled(write(100, src.Span(0, size), dst, margin)), send(i, src.Span(0, 1)))
		clear(src.Bytes[:size]) // the Send's completion frees the Write's memory too
		client.wantRecv(i, 1)
		f.wantPlaced(dst, want)
	}
	server.wantQuiet()
}

func testRead(f fabric) {
	server, client := f.pair()
	for _, ends := range [][2]*end{{server, client}, {client, server}} {
		reader, peer := ends[0], ends[1]
		src, dst := peer.filled(largest+len(sizes), backend.RemoteRead, 1), reader.alloc(largest+2*margin, backend.LocalWrite)
		peer.tell(reader)
		for i, size := range sizes {
			reader.do(read(i, dst.Span(margin, size), src, i))
			f.wantPlaced(dst, src.Bytes[i:][:size])
		}

		// Reads beyond ORD wait their turn.
		const size = 3000
		var reads []backend.WorkRequest
		for i := range 4 * readDepth {
			reads = append(reads, read(i, dst.Span(i*size, size), src, i*size))
		}
		reader.do(reads...)
		f.wantBytes("data read", dst.Bytes[:len(reads)*size], src.Bytes[:len(reads)*size])
	}
}

func testZeroLength(f fabric) {
	server, client := f.pair()
	m := client.alloc(8, remote)
	nothing := backend.Span{Key: 0xbad00, Addr: 1}
	client.recv(1, m.Span(0, 8))
	server.do(write(1, nothing, m, 0), read(2, nothing, m, 0), send(3, nothing))
	client.wantRecv(1, 0)
	f.wantBytes("memory", m.Bytes, make([]byte, 8))
	server.post()
	if n, err := server.qp.PostRecv(nil); n != 0 || err != nil {
		f.Errorf("PostRecv of nothing returned %d, %v", n, err)
	}
	server.wantQuiet()
}

// Only signalled requests complete, and they give back the slots of the rest.
func testSignalling(f fabric) {
	const depth, size = 4, 5000
	server, client := f.connect(f.listen(), backend.Queues{Send: depth, Recv: 1})
	server.startPolling()
	local, peer := server.alloc(3*size, backend.LocalWrite), client.alloc(2*size, remote)
	for i := range 10 * depth {
		fill(local.Bytes, i)
		// A Write's success vouches for the Read before it.
		server.do(
			unsignalled(write(1, local.Span(0, size), peer, 0)),
			unsignalled(read(2, local.Span(size, size), peer, 0)),
			unsignalled(write(3, local.Span(2*size, size), peer, size)),
			write(100+i, local.Span(0, 1), peer, size),
		)
		f.wantBytes("data read", local.Bytes[size:2*size], local.Bytes[:size])
	}
	// A chain may span calls.
	for i := range 3 * depth {
		server.post(unsignalled(write(1, local.Span(0, 8), peer, 0)))
		server.post(unsignalled(write(2, local.Span(0, 8), peer, 8)))
		server.do(write(100+i, local.Span(0, 8), peer, 16))
	}
	server.wantQuiet()
}

func testReadSeesWrite(f fabric) {
	const size = 100_000
	server, client := f.pair()
	src, dst, peer := server.alloc(size, 0), server.alloc(size, backend.LocalWrite), client.alloc(size, remote)
	for i := range 4 {
		fill(src.Bytes, i)
		server.do(write(1, src.Span(0, size), peer, 0), read(2, dst.Span(0, size), peer, 0))
		f.wantBytes("data read", dst.Bytes, src.Bytes)
	}
}

// A fenced Write does not overtake a Read of the same range, and the queue
// resumes without another post.
func testFence(f fabric) {
	const size, tail = largest, 512
	server, client := f.pair()
	src, dst := server.filled(tail, 0, 1), server.alloc(size, backend.LocalWrite)
	peer, inbox := client.alloc(size, remote), client.alloc(tail, backend.LocalWrite)
	for i := range 3 {
		old := bytes.Clone(fill(peer.Bytes, 10+i))
		client.tell(server)
		client.recv(1, backend.Span{})
		server.do(read(1, dst.Span(0, size), peer, 0), fenced(write(2, src.Span(0, tail), peer, size-tail)), send(3, backend.Span{}))
		client.wantRecv(1, 0)
		f.wantBytes("data read", dst.Bytes, old)
		f.wantBytes("data written", peer.Bytes[size-tail:], src.Bytes)
	}

	// A fenced Send carries what the Read before it fetched.
	client.recv(2, inbox.Span(0, tail))
	server.do(unsignalled(read(1, dst.Span(0, size), peer, 0)), fenced(send(2, dst.Span(size-tail, tail))))
	client.wantRecv(2, tail)
	f.wantBytes("data sent", inbox.Bytes, src.Bytes)
}

func testConcurrentPosts(f fabric) {
	const posters, rounds, size = 8, 20, 2000
	server, client := f.pair()
	src, dst := client.filled(posters*rounds*size, remote, 1), server.alloc(posters*rounds*size, backend.LocalWrite)
	client.tell(server)

	var wg sync.WaitGroup
	defer wg.Wait()
	var done [posters]chan struct{}
	for p := range done {
		done[p] = make(chan struct{}, rounds)
		defer close(done[p])
		key := server.region()
		wg.Go(func() {
			for i := range rounds {
				key = key.Next()
				offset := (p*rounds + i) * size
				if _, err := server.qp.PostSend(bundle(p, key, dst.Span(offset, size), src, offset)); err != nil {
					f.Errorf("PostSend: %v", err)
					server.qp.Disconnect()
					return
				}
				if _, ok := <-done[p]; !ok {
					return
				}
			}
		})
	}
	for range posters * rounds {
		c := server.next(server.sends)
		if c.ID >= posters || c.Op != backend.OpLocalInv || c.Status != backend.StatusOK {
			f.Fatalf("got completion %+v, want a bundle's success", c)
		}
		done[c.ID] <- struct{}{}
	}
	f.wantBytes("data read", dst.Bytes, src.Bytes)
	server.wantQuiet()
}

// Memory works on another queue pair exactly if the domains are equal, and
// then outlives the queue pair that it came from.
func testSharedDomain(f fabric) {
	first, dialled := f.pair()
	second, client := f.pair()
	if d := client.qp.Domain(); d == dialled.qp.Domain() || d == second.qp.Domain() {
		f.Fatalf("a dialled queue pair shares its domain")
	}
	m, inbox := first.filled(100, 0, 1), client.alloc(100, backend.LocalWrite)
	client.recv(1, inbox.Span(0, 100))
	if first.qp.Domain() != second.qp.Domain() {
		second.wantRefused(send(1, m.Span(0, 100)))
		return
	}
	first.close()
	second.do(send(1, m.Span(0, 100)))
	client.wantRecv(1, 100)
	f.wantBytes("message", inbox.Bytes, m.Bytes)
}
