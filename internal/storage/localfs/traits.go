package localfs

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/lease"
)

// traits are what sets a type of filesystem apart. The zero value is the
// cautious one, for a filesystem whose every call may wait for a network.
type traits struct {
	local           bool // fstat never waits, and a write depends on the thread's capabilities only
	memory          bool // nothing waits, and there is nothing to sync
	exclusiveWrites bool // a buffered write locks the whole file
	posixRights     bool // the mode and the POSIX ACL alone decide who may read, write and search
	leasable        bool // nothing changes without this kernel's knowledge
	reserve         bool // some blocks are kept for uid 0
	subvolumes      bool // inode numbers repeat, under other device numbers
	layered         bool // a file's birth time changes when it is copied up
	unstableHandles bool // the kernel's handles last only while it caches the inode
	looseEntries    bool // the inode numbers in a directory may differ from stat's
	autofs, zfs     bool // they have automount points
	kernel          bool // its files are the kernel's controls and processes' memory, the key included
	journal         journal
	limits          Limits
}

// remote reports whether a daemon or another host may keep the files. It can refuse
// root what it allows a user, and hide a file that is removed while it is open.
func (t *traits) remote() bool { return !t.local && !t.layered }

const (
	zfsMagic       = 0x2fc12fc1
	configfsMagic  = 0x62656570
	fusectlMagic   = 0x65735543
	mqueueMagic    = 0x19800202
	nfsdMagic      = 0x6e667364
	rpcPipefsMagic = 0x67596969
)

func traitsOf(s *unix.Statfs_t) traits {
	t := traits{leasable: lease.Works(s), limits: Limits{NameMax: uint32(min(s.Namelen, maxName)), LinkMax: math.MaxInt32, MaxFileSize: math.MaxInt64}}
	switch s.Type {
	case unix.EXT4_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.RAMFS_MAGIC:
		t.local, t.exclusiveWrites, t.posixRights = true, true, true
	}
	switch s.Type {
	case unix.EXT4_SUPER_MAGIC:
		t.reserve, t.journal = true, ext4Journal
		t.limits.LinkMax, t.limits.MaxFileSize = 65000, math.MaxUint32*uint64(s.Bsize)
	case unix.F2FS_SUPER_MAGIC:
		t.reserve = true
	case unix.XFS_SUPER_MAGIC:
		t.journal = xfsJournal
	case zfsMagic:
		t.local, t.zfs = true, true
	case unix.AUTOFS_SUPER_MAGIC:
		t.autofs = true
	case unix.BTRFS_SUPER_MAGIC:
		t.subvolumes, t.journal, t.limits.LinkMax = true, btrfsJournal, 65535
	case unix.TMPFS_MAGIC, unix.RAMFS_MAGIC:
		t.memory = true
	case unix.OVERLAYFS_SUPER_MAGIC:
		t.layered, t.looseEntries = true, true
	case unix.FUSE_SUPER_MAGIC:
		t.unstableHandles, t.looseEntries = true, true
	case unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC, unix.DEBUGFS_MAGIC,
		unix.TRACEFS_MAGIC, unix.SECURITYFS_MAGIC, unix.SELINUX_MAGIC, unix.SMACK_MAGIC, unix.BPF_FS_MAGIC, unix.PSTOREFS_MAGIC,
		unix.EFIVARFS_MAGIC, unix.BINFMTFS_MAGIC, unix.DEVPTS_SUPER_MAGIC, unix.RDTGROUP_SUPER_MAGIC,
		configfsMagic, fusectlMagic, mqueueMagic, nfsdMagic, rpcPipefsMagic:
		t.kernel = true
	case unix.MSDOS_SUPER_MAGIC, unix.EXFAT_SUPER_MAGIC:
		t.limits.LinkMax, t.limits.CaseInsensitive = 1, true
	}
	return t
}
