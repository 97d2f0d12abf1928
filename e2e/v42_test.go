//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"os"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// onlyV4 has what NFSv3 cannot do, or does in another way.
var onlyV4 = []workload{
	{"exclusive", (*workloadRun).exclusive, nil},
	{"epochs", (*workloadRun).epochs, nil},
	{"new-files", (*workloadRun).newFiles, func(j *workloadRun) bool { return j.full }},
	{"xattrs", (*workloadRun).xattrs, func(j *workloadRun) bool { return j.version == rig.V42 }},
	{"space", (*workloadRun).space, func(j *workloadRun) bool { return j.version == rig.V42 }},
	{"umask", (*workloadRun).umask, func(j *workloadRun) bool { return j.version == rig.V42 && j.full }},
	{"rsync", (*workloadRun).rsync, func(j *workloadRun) bool { return j.version == rig.V42 && j.full }},
	{"acl", (*workloadRun).nfs4ACL, func(j *workloadRun) bool { return j.full }},
	// A server in a guest would take minutes over it.
	{"copy", (*workloadRun).copyOnServer, func(j *workloadRun) bool { return j.version == rig.V42 && j.fabric == rig.OverSoft }},
}

// makeAndCheck runs one workload through a mount, and another on the server's disk and through a fresh mount.
func (j *workloadRun) makeAndCheck(ctx context.Context, maker, checker, name string, numbers ...int) error {
	client := func(command string) error {
		return j.mounted(ctx, mountSpec{}, func(dir string) error { return work(ctx, j.Client, command, dir+name, numbers...) })
	}
	return trace.InTurn(
		func() error { return client(maker) },
		func() error { return work(ctx, j.ServerNode, checker, j.stored+name, numbers...) },
		func() error { return client(checker) },
	)
}

func (j *workloadRun) exclusive(ctx context.Context) error {
	return j.makeAndCheck(ctx, "excl-create", "excl-check", "/file")
}

// xattrs stays within the one block that ext4 has for them.
func (j *workloadRun) xattrs(ctx context.Context) error {
	return j.makeAndCheck(ctx, "xattr-set", "xattr-check", "/file", 0, 1, 128, 129, 3001)
}

func (j *workloadRun) space(ctx context.Context) error {
	return j.makeAndCheck(ctx, "space-make", "space-check", "")
}

// callsDuring returns the calls that m sends while f runs, and their sum.
func callsDuring(ctx context.Context, m *rig.Mount, f func() error) (calls map[string]int64, sum int64, err error) {
	before, err := m.Calls(ctx)
	if err != nil {
		return nil, 0, err
	}
	if err := f(); err != nil {
		return nil, 0, err
	}
	if calls, err = m.Calls(ctx); err != nil {
		return nil, 0, err
	}
	for name := range calls {
		calls[name] -= before[name]
		sum += calls[name]
	}
	maps.DeleteFunc(calls, func(_ string, n int64) bool { return n == 0 })
	return calls, sum, nil
}

// epochs reads unchanged files three times, as a training job does. Delegations spare it the calls.
func (j *workloadRun) epochs(ctx context.Context) error {
	files := 100
	if j.full {
		files = 1000
	}
	if j.full && j.ServerNode != j.Host {
		j.Daemon.OpenFiles = 16384 // delegations get an eighth of them
		if err := trace.Join(j.Daemon.Stop(ctx), j.Daemon.Start(ctx)); err != nil {
			return err
		}
	}
	// A server gives no delegation during the grace period of an earlier restart.
	if err := trace.Join(work(ctx, j.ServerNode, "samples-write", j.stored, files), awaitGraceEnd(ctx, j.Daemon)); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{}, func(dir string) error {
		m := &rig.Mount{Node: j.Client, Dir: strings.TrimSuffix(dir, "/"+j.name)}
		pass := func() error { return work(ctx, j.Client, "samples-read", dir, files) }
		if err := trace.InTurn(pass, pass); err != nil {
			return err
		}
		calls, sum, err := callsDuring(ctx, m, pass)
		fmt.Fprintf(os.Stderr, "the third pass over %d files sent %d calls\n", files, sum)
		return trace.Join(err, expect(sum < 20, "the third pass sent %v", calls))
	})
}

// newFiles reads each file twice as soon as it is written. The first read must get a delegation.
func (j *workloadRun) newFiles(ctx context.Context) error {
	const files, script = 10, `cd $1; for f in $(seq $2); do echo $f >$f; read a <$f; read b <$f; test $a$b = $f$f; done`
	if err := awaitGraceEnd(ctx, j.Daemon); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{}, func(dir string) error {
		m := &rig.Mount{Node: j.Client, Dir: strings.TrimSuffix(dir, "/"+j.name)}
		calls, _, err := callsDuring(ctx, m, shellStep(ctx, j.Client, script, dir, fmt.Sprint(files)))
		return trace.Join(err, expect(calls["OPEN"]+calls["OPEN_NOATTR"] == 2*files, "%d files took %v", files, calls))
	})
}

// umask must yield to a default ACL, as in a local directory.
func (j *workloadRun) umask(ctx context.Context) error {
	const (
		prepare = `mkdir -p $1/shared $1/plain; setfacl -m d:u:1000:rwx,d:g::rwx,d:o::rx $1/shared`
		create  = `cd $1; umask 077; touch shared/file plain/file; mkdir shared/dir plain/dir; mkfifo shared/fifo; set -C; : >shared/exclusive >plain/exclusive`
		list    = `cd $1; getfacl -n shared/* plain/*`
	)
	want, err := j.ServerNode.Shell(ctx, prepare+"\n"+create+"\n"+list, j.stored+".reference")
	if err != nil {
		return err
	}
	return trace.InTurn(
		shellStep(ctx, j.ServerNode, prepare, j.stored),
		func() error {
			return j.mounted(ctx, mountSpec{}, func(dir string) error { return shellStep(ctx, j.Client, create, dir)() })
		},
		func() error {
			got, err := j.ServerNode.Shell(ctx, list, j.stored)
			return trace.Join(err, sameLines(got, want))
		},
	)
}

// rsync copies a tree with its attributes, from one directory of the mount to another.
func (j *workloadRun) rsync(ctx context.Context) error {
	const list = `cd $1; getfattr -d . file sub sub/read-only; stat -c '%n %a %u %Y' file sub sub/read-only; cat file`
	want, err := j.ServerNode.Shell(ctx, `
		mkdir -p $1/sub; cd $1; echo text >file; : >sub/read-only
		setfattr -n user.origin -v lab file sub sub/read-only; setfattr -n user.empty file
		chmod 444 sub/read-only; chown 1000 file; touch -d 2001-02-03 file sub sub/read-only
		`+list, j.stored+"/from")
	if err != nil {
		return err
	}
	err = j.mounted(ctx, mountSpec{}, func(dir string) error {
		return j.Client.RunAll(ctx, []string{"rsync", "-aX", dir + "/from/", dir + "/to"})
	})
	if err != nil {
		return err
	}
	got, err := j.ServerNode.Shell(ctx, list, j.stored+"/to")
	return trace.Join(err, sameLines(got, want))
}

// nfs4ACL sets an ACL on each side and reads it on the other. The large one fits no Send.
func (j *workloadRun) nfs4ACL(ctx context.Context) error {
	const onServer = `cd $1; mkdir -m 750 dir; echo secret >file; touch theirs large; chmod 600 file theirs large; setfacl -m u:1000:rw,g:2000:r theirs`
	if _, err := j.ServerNode.Shell(ctx, onServer, j.stored); err != nil {
		return err
	}
	prints := func(n *rig.Node, dir, script, want string) error {
		got, err := n.Shell(ctx, "cd $1; "+script, dir)
		return trace.Join(err, sameLines(got, want))
	}
	return j.mounted(ctx, mountSpec{}, func(dir string) error {
		return trace.Join(
			prints(j.Client, dir, `
				nfs4_setfacl -a A::1000:R file; nfs4_setfacl -a A:fdg:2000:RX dir
				nfs4_setfacl -a "$(seq -s, -f A::%g:R 3000 3299)" large
				for id in 1000 1001; do setpriv --reuid=$id --regid=$id --clear-groups cat file 2>/dev/null || echo refused; done
				nfs4_getfacl theirs | grep 000:; nfs4_getfacl large | grep -c '^A::3'`,
				"secret\nrefused\nA::1000:rwatcy\nA:g:2000:rtcy\n300\n"),
			prints(j.ServerNode, j.stored, `getfacl -n file dir | grep 000:; getfacl -n large | grep -c '^user:3...:r--$'`,
				"user:1000:r--\ngroup:2000:r-x\ndefault:group:2000:r-x\n300\n"),
		)
	})
}

// duplicates copies or clones a file of 1 GiB through a mount, which must move under 1 MiB on the wire.
func duplicates(ctx context.Context, p *rig.Pair, mounted, stored string, clone int) error {
	moved := func() (sum int64, err error) {
		for _, way := range []string{"rx", "tx"} {
			var n int64
			text, err := p.Client.ReadFile(ctx, "/sys/class/net/eth0/statistics/"+way+"_bytes")
			if err == nil {
				_, err = fmt.Sscan(text, &n)
			}
			if err != nil {
				return 0, err
			}
			sum += n
		}
		return sum, nil
	}
	var before, after int64
	return trace.InTurn(
		func() (err error) { before, err = moved(); return err },
		func() error { return work(ctx, p.Client, "duplicate", mounted, clone) },
		func() (err error) { after, err = moved(); return err },
		func() error {
			fmt.Fprintf(os.Stderr, "duplicating 1 GiB moved %d bytes\n", after-before)
			return expect(after > before && after-before < mib, "%d bytes crossed the wire", after-before)
		},
		shellStep(ctx, p.ServerNode, `[ $(stat -c %s $1.copy) = 1073741824 ]; cmp $1 $1.copy; rm $1 $1.copy`, stored),
	)
}

func (j *workloadRun) copyOnServer(ctx context.Context) error {
	if _, err := j.ServerNode.Shell(ctx, `seq 200000000 | head -c 1G >$1/file`, j.stored); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{}, func(dir string) error { return duplicates(ctx, j.Pair, dir+"/file", j.stored+"/file", 0) })
}

// xfs has what ext4 lacks: clones, and attributes that are larger than the Reply chunk for a small buffer.
func (s *pairCheck) xfs(ctx context.Context) error {
	sizes := []int{4096, 4097, 8191, 20001, 64 * kib}
	var m *rig.Mount
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `
			mount -t xfs $2 $1; cd $1
			seq 500000 >file; truncate -s 1000M file; seq 500000 >>file; truncate -s 1G file`, s.dir, furtherDisk(xfsDisk)),
		func() (err error) { m, err = s.share(ctx, trusting); return err },
		func() error { return duplicates(ctx, s.Pair, m.Dir+"/file", s.dir+"/file", 1) },
		func() error { return work(ctx, s.Client, "xattr-set", m.Dir+"/marked", sizes...) },
		func() error { return work(ctx, s.ServerNode, "xattr-check", s.dir+"/marked", sizes...) },
		func() error { return m.Unmount(ctx) },
		func() (err error) { m, err = s.MountAt(ctx, s.dir); return err },
		func() error { return work(ctx, s.Client, "xattr-check", m.Dir+"/marked", sizes...) },
		func() error { return m.Unmount(ctx) },
		func() error { return s.whileDown(ctx, `rm $1/marked; umount $1`, s.dir) },
	)
}

// namespace walks the pseudo filesystem, and then the same exports beneath fsid=0.
func (s *pairCheck) namespace(ctx context.Context) error {
	exports := rig.Line(s.dir+"/lab/ours", "ro") + rig.Line(s.dir+"/lab/ours/inner", trusting) +
		s.dir + "/lab/theirs 198.51.100.1(rw)\n" + s.dir + "/far/theirs 198.51.100.1(rw)\n"
	sees := func(path, script, want string) func() error {
		return trace.Step(func() error {
			m, err := s.MountAt(ctx, path)
			if err != nil {
				return err
			}
			got, err := s.Client.Shell(ctx, `cd $1; may() { if (eval "$1") 2>/dev/null; then echo yes; else echo no; fi; }; `+script, m.Dir, s.dir)
			return trace.Join(err, sameLines(got, want), shellStep(ctx, s.Client, `umount -R $1`, m.Dir)())
		})
	}
	missing := func(path string) func() error {
		return trace.Step(func() error {
			_, err := s.MountAt(ctx, path, "retry=0")
			return expect(err != nil && strings.Contains(err.Error(), "No such file"), "a mount of %s ends with: %v", path, err)
		})
	}
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `cd $1; mkdir -p lab/ours/inner lab/theirs lab/private far/theirs; echo outer >lab/ours/file`, s.dir),
		func() error { return s.Serve(ctx, exports) },
		sees("/", `
			cd .$2; echo *; echo lab/*; cat lab/ours/file
			may 'cd lab/theirs'; may 'cd lab/private'; may ': >lab/new'; may ': >lab/ours/new'; may 'echo inner >lab/ours/inner/new'`,
			"lab\nlab/ours\nouter\nno\nno\nno\nno\nyes\n"),
		func() error { return expectFile(ctx, s.ServerNode, s.dir+"/lab/ours/inner/new", "inner\n") },
		missing(s.dir+"/lab/theirs"),
		func() error { return s.Serve(ctx, rig.Line(s.dir+"/lab", "ro,fsid=0")+exports) },
		sees("/", `echo *; cat ours/file; may ': >new'`, "ours private theirs\nouter\nno\n"),
		sees("/ours/inner", `cat new; may ': >second'`, "inner\nyes\n"),
		missing("/far"),
	)
}
