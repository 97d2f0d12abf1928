// Package localfs serves ordinary directories by file handle. It owns
// handles, descriptors, the caller's identity and durability, and knows
// nothing of XDR or of who may mount what.
//
// # Errors
//
// Methods fail with a bare [syscall.Errno], or with [ErrBadHandle] or
// [ErrNotSync]. ESTALE means that a handle names no file
// and never will. EAGAIN means that nothing was changed and the cause will
// pass: a filesystem is not mounted yet, or a search for the file is under
// way. Results come with as many attributes as are known, on failure too;
// [Attr.Valid] tells.
//
// # The way of a call
//
// A handle is opened as a [File]. Behind that is a node, which holds an O_PATH descriptor and is found by
// the handle's bytes, so a handle is authenticated only when its node is made.
// A node keeps, per caller, the descriptors that were opened for reading or
// writing and what the kernel said of the caller's rights. Both are trusted
// for a second and dropped after two idle ones. Whether the export still leads
// to the node's mount is also checked once a second. Nodes of one file share an
// inode, which orders changes and flushes.
//
// A call that needs its caller's identity is run by [FS.Go] on a thread that does
// nothing else for its whole life, because a thread that has ever changed its
// credentials is refused by RDMA descriptors. Most changes of a directory do without
// such a thread: an io_uring makes them with a copy of its credentials.
//
// A change is flushed after its lock is released, so calls that wait together
// share one flush. The package needs /proc, and Linux 5.8 or RHEL 8's kernel.
//
// docs/formats.md describes the bytes of a handle.
package localfs
