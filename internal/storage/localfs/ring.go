package localfs

import (
	"errors"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A ring is an io_uring that runs one request at a time, while its caller waits.
type ring struct {
	fd          int
	queues, sqe []byte // mapped from the kernel
	sq, cq      ringOffsets
	names       [2][maxName + 1]byte // of the request; the kernel reads them as it takes that
}

// ringParams is struct io_uring_params.
type ringParams struct {
	sqEntries, cqEntries, flags, _, _, features uint32
	_                                           [4]uint32
	sq, cq                                      ringOffsets
}

// ringOffsets is the part that struct io_sqring_offsets and io_cqring_offsets share.
type ringOffsets struct {
	head, tail, _, _, _ uint32
	entries             uint32 // of the completion queue only
	_                   [4]uint32
}

// A submission is struct io_uring_sqe.
type submission struct {
	op          entryOp
	_           [3]byte
	dir         int32
	name2, name uint64
	arg, flags  uint32
	_           [10]byte
	as          personality
	_           [20]byte
}

// A completion is struct io_uring_cqe.
type completion struct {
	_      uint64
	result int32
	_      uint32
}

// A personality names credentials that a ring keeps. It is not zero.
type personality uint16

const (
	ringCompletions = 2 // the kernel makes room for twice the submissions

	// featureCQESkip came with Linux 5.17, which has all the requests that are used
	// here, and runs them on ordinary threads of the process.
	featureCQESkip      = 1 << 11
	offSubmissions      = 0x10000000 // IORING_OFF_SQES
	enterGetEvents      = 1
	registerPersonality = 9
)

func newRing() (*ring, error) {
	var p ringParams
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, errno
	}
	r, err := &ring{fd: int(fd), sq: p.sq, cq: p.cq}, error(unix.ENOSYS)
	const protection = unix.PROT_READ | unix.PROT_WRITE
	if p.features&featureCQESkip != 0 && p.cqEntries == ringCompletions {
		r.queues, err = unix.Mmap(r.fd, 0, int(p.cq.entries)+ringCompletions*int(unsafe.Sizeof(completion{})), protection, unix.MAP_SHARED)
	}
	if err == nil {
		r.sqe, err = unix.Mmap(r.fd, offSubmissions, int(unsafe.Sizeof(submission{})), protection, unix.MAP_SHARED)
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *ring) close() {
	_, _ = unix.Munmap(r.queues), unix.Munmap(r.sqe) // which fails only for what is not mapped
	unix.Close(r.fd)
}

// register has the ring keep the credentials that the calling thread has now.
func (r *ring) register() (personality, error) {
	id, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), registerPersonality, 0, 0, 0, 0)
	return personality(id), errOf(errno)
}

func (r *ring) counter(offset uint32) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&r.queues[offset]))
}

func (r *ring) name(i int, name []byte) uint64 {
	r.names[i][copy(r.names[i][:maxName], name)] = 0
	return uint64(uintptr(unsafe.Pointer(&r.names[i])))
}

// errNotRun says that a request has changed nothing, and that its ring is of no more use.
var errNotRun = errors.New("the ring did not run the request")

// run is [entryChange.run] with the credentials of a personality.
func (r *ring) run(as personality, e *entryChange) (fd int, err error) {
	s := submission{op: e.op, as: as, dir: int32(e.dir), name: r.name(0, e.name), arg: e.mode, flags: uint32(e.flags)}
	if e.op == opRenameat {
		s.arg, s.name2 = uint32(e.toDir), r.name(1, e.toName)
	}
	*(*submission)(unsafe.Pointer(&r.sqe[0])) = s

	// The kernel cancels the requests of a thread that ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	submitted, taken := r.counter(r.sq.tail).Add(1), r.counter(r.sq.head)
	for r.counter(r.cq.tail).Load() != submitted {
		// A signal may end the wait early.
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(submitted-taken.Load()), 1, enterGetEvents, 0, 0)
		if taken.Load() != submitted && errno != unix.EINTR {
			return -1, errNotRun
		}
	}
	result := (*[ringCompletions]completion)(unsafe.Pointer(&r.queues[r.cq.entries]))[(submitted-1)%ringCompletions].result
	r.counter(r.cq.head).Store(submitted)
	switch {
	case result == -int32(unix.ECANCELED): // the kernel could not start a thread for it
		return -1, errNotRun
	case result < 0:
		return -1, unix.Errno(-result)
	case e.op != opOpenat:
		return -1, nil
	}
	return int(result), nil
}
