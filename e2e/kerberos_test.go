//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestKerberos has Linux's client and rpc.gssd use a server in a realm with MIT's KDC.
func TestKerberos(t *testing.T) {
	versions := []rig.Version{rig.V3, rig.V42}
	if !ours() { // the rig starts the kernel's server without NFSv4
		versions = versions[:1]
	}
	latest := versions[len(versions)-1]
	type step func(*realmStep, context.Context, rig.Version) error
	// each runs a step with every version. once takes only the latest, unless the tests are long.
	steps := func(t *testing.T, series kernel.Series) (each, once func(string, step)) {
		s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (*realmRig, error) { return bootRealmRig(ctx, r, series) })
		run := func(name string, v rig.Version, do step) {
			name = versioned(name, v)
			s.run(t, name, func(ctx context.Context, k *realmRig) error {
				step := &realmStep{realmRig: k, name: name, stored: filepath.Join(k.Server.Export().Dir, name)}
				if err := k.ServerNode.Mkdir(ctx, step.stored); err != nil {
					return err
				}
				return do(step, ctx, v)
			})
		}
		each = func(name string, do step) {
			for _, v := range versions {
				run(name, v, do)
			}
		}
		if long() {
			return each, each
		}
		return each, func(name string, do step) { run(name, latest, do) }
	}
	sizes := func(proto rig.Proto, f flavor) step {
		return func(s *realmStep, ctx context.Context, v rig.Version) error { return s.sizes(ctx, v, proto, f) }
	}

	t.Run(string(kernel.Linux612), func(t *testing.T) {
		each, once := steps(t, kernel.Linux612)
		for _, f := range kerberosFlavors {
			each("sizes-"+string(f), sizes(rig.RDMA, f))
		}
		once("tcp", sizes(rig.TCP, krb5p))
		each("users", (*realmStep).users)
		each("weak-flavor", (*realmStep).weakFlavor)
		once("capture", (*realmStep).capture)
		each("changed-byte", (*realmStep).changedByte)
		once("mixed-enctypes", (*realmStep).mixedEnctypes)
		if ours() { // rpc.svcgssd ignores permitted_enctypes
			once("sha1", (*realmStep).sha1)
		}
		each("restart", (*realmStep).restart)
		once("expiry", (*realmStep).expiry)
		if ours() {
			once("doctor-server", (*realmStep).doctorOnServer)
			once("doctor-client", (*realmStep).doctorOnClient)
		}
	})
	if long() {
		// This kernel knows only the types with SHA-1.
		t.Run(string(kernel.Linux61), func(t *testing.T) {
			each, _ := steps(t, kernel.Linux61)
			for _, f := range kerberosFlavors {
				each("sizes-"+string(f), sizes(rig.RDMA, f))
			}
		})
	}
}

// The encryption types of contexts.
const aes256SHA1, aes256SHA2 = "18", "20"

// sizes writes files of the sizes at which the way of the data changes, checks them on the
// server's disk, and reads them back through a fresh mount.
func (s *realmStep) sizes(ctx context.Context, v rig.Version, proto rig.Proto, f flavor) error {
	sizes := []int{1, mib}
	if long() {
		sizes = around(4, 1, mib)
	}
	// One connection must have carried it all, and with krb5 the data must have gone in its own chunks.
	travelled := func(m *rig.Mount, reading bool) error {
		transports, err := m.Transports(ctx)
		if err != nil || proto == rig.TCP {
			return err
		}
		t := transports[0]
		return trace.Join(
			expect(t.Connects == 1, "the client has reconnected: %+v", t),
			expect(reading || t.ReadChunks > 0, "no call was long: %+v", t),
			expect(!reading || (t.WriteChunks > 0) == (f == krb5), "only krb5 has Write chunks: %+v", t))
	}
	return trace.InTurn(
		func() error {
			return s.mounted(ctx, v, proto, f, func(m *rig.Mount, dir string) error {
				if proto == rig.RDMA {
					out, err := s.workAs(ctx, alice, "thresholds", m.Dir)
					var write, read int
					if _, scanErr := fmt.Sscan(out, &write, &read); err != nil || scanErr != nil {
						return trace.Join(err, scanErr)
					}
					if min(write, read) < 2*kib || max(write, read) >= 4*kib {
						return fmt.Errorf("WRITEs are inline up to %d bytes and READs up to %d; want a little under 4096", write, read)
					}
					sizes = append(sizes, around(scale(1, 8), write, read)...)
					slices.Sort(sizes)
					sizes = slices.Compact(sizes)
				}
				_, err := s.workAs(ctx, alice, "matrix-write", dir, sizes...)
				return trace.Join(err, travelled(m, false))
			})
		},
		func() error { return work(ctx, s.ServerNode, "matrix-stored", s.stored, sizes...) },
		func() error {
			return s.mounted(ctx, v, proto, f, func(m *rig.Mount, dir string) error {
				_, err := s.workAs(ctx, bob, "matrix-read", dir, sizes...)
				return trace.Join(err, travelled(m, true))
			})
		},
	)
}

const denied = "Permission denied|Operation not permitted"

// users shows that the ticket alone says who a process is.
func (s *realmStep) users(ctx context.Context, v rig.Version) error {
	// Only the server knows that alice is in these groups, which are more than AUTH_SYS has room for.
	const firstGroup, lastGroup, stranger, nobody = 5001, 5020, 4999, 65534
	var groups string
	for gid := firstGroup; gid <= lastGroup; gid++ {
		groups += fmt.Sprintf("team%d:x:%[1]d:alice\n", gid)
	}
	before, err := s.ServerNode.ReadFile(ctx, "/etc/group")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return s.ServerNode.WriteFile(ctx, "/etc/group", before+groups) },
		func() error {
			return s.Client.AppendFile(ctx, "/etc/group", fmt.Sprintf("team%d:x:%[1]d:\n", firstGroup))
		},
		shellStep(ctx, s.ServerNode, `cd $1; echo secret >hers; chown alice hers; chmod 600 hers; install -d -m 770 -g $2 team`,
			s.stored, fmt.Sprint(lastGroup)),
		// The uid of alice has bob's ticket, and one that no host knows has hers.
		func() error { return s.realm.LogIn(ctx, s.Client, alice.ID, bob.Name) },
		func() error { return s.realm.LogIn(ctx, s.Client, stranger, alice.Name) },
		shellStep(ctx, s.Client, `rm $1`, rig.TicketCache(bob.ID)),
		func() error {
			return s.mounted(ctx, v, rig.RDMA, krb5, func(_ *rig.Mount, dir string) error {
				return trace.InTurn(
					s.refused(ctx, bob.ID, denied+"|Stale file handle", `: >$1/without-ticket`, dir),
					s.as(ctx, stranger, `cd $1; read -r word <hers; [ $word = secret ]; : >by-alice; : >team/by-alice; chgrp $2 by-alice`,
						dir, fmt.Sprint(firstGroup)),
					s.as(ctx, alice.ID, `: >$1/by-bob`, dir),
					s.refused(ctx, alice.ID, denied, `: <$1/hers`, dir),
					s.refused(ctx, alice.ID, denied, `: >$1/team/by-bob`, dir),
					s.as(ctx, 0, `: >$1/by-machine`, dir),
					s.refused(ctx, 0, denied, `: <$1/hers`, dir),
				)
			})
		},
		func() error {
			got, err := s.ServerNode.Shell(ctx, `cd $1; stat -c '%n %u:%g' by-* team/*; [ ! -e without-ticket ]`, s.stored)
			want := fmt.Sprintf("by-alice %d:%d\nby-bob %d:%[3]d\nby-machine %d:%[4]d\nteam/by-alice %[1]d:%[1]d\n", alice.ID, firstGroup, bob.ID, nobody)
			return trace.Join(err, expect(got == want, "the server has\n%swant\n%s", got, want))
		},
		func() error {
			return trace.Join(s.ServerNode.WriteFile(ctx, "/etc/group", before), s.logIn(ctx, alice), s.logIn(ctx, bob))
		},
	)
}

// weakFlavor gives sec=sys less, and then nothing, while a client has handles that it got with it.
func (s *realmStep) weakFlavor(ctx context.Context, v rig.Version) error {
	e := s.Server.Export().By(v)
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `cd $1; echo public >public; echo secret >secret; chmod 666 *`, s.stored),
		func() error { return s.export(ctx, "sec=krb5p,rw,sec=sys,ro") },
		func() error {
			return s.mounted(ctx, v, rig.RDMA, sys, func(_ *rig.Mount, dir string) error {
				return trace.InTurn(
					s.as(ctx, alice.ID, `cd $1; grep -q public public; [ -r secret ]`, dir),
					s.refused(ctx, alice.ID, "Read-only", `: >$1/new`, dir),
					func() error { return s.export(ctx, "sec=krb5p,rw") },
					s.refused(ctx, alice.ID, denied+"|Input/output error", `cat $1/secret`, dir),
					s.refused(ctx, alice.ID, denied+"|Input/output error", `ls $1`, dir),
					s.refused(ctx, alice.ID, denied+"|Input/output error", `: >$1/new`, dir),
				)
			})
		},
		func() error {
			for _, f := range []flavor{sys, krb5i} {
				_, err := s.Client.Mount(ctx, e, rig.RDMA, "retry=0,sec="+string(f))
				if err == nil || !strings.Contains(err.Error(), "access denied") && !strings.Contains(err.Error(), "not permitted") {
					return trace.Join(err, fmt.Errorf("a mount with sec=%s was not refused", f))
				}
			}
			return nil
		},
		// A mount that names no flavor learns it from the server.
		func() error {
			m, err := s.Client.Mount(ctx, e, rig.RDMA)
			if err != nil {
				return err
			}
			return trace.Join(m.Expect(ctx, "sec=krb5p"), s.as(ctx, alice.ID, `[ ! -e $1/new ]; : >$1/new`, filepath.Join(m.Dir, s.name))(), m.Unmount(ctx))
		},
		func() error { return s.export(ctx, anyKerberos) },
	)
}

// capture looks for a file's data and name on the wire. That krb5i shows both proves the search.
func (s *realmStep) capture(ctx context.Context, v rig.Version) error {
	for _, f := range []flavor{krb5i, krb5p} {
		written, read, name := "written under "+string(f)+". ", "read under "+string(f)+". ", "named-under-"+string(f)
		pcap := filepath.Join(s.Logs(), name+".pcap")
		err := trace.InTurn(
			func() error {
				return s.ServerNode.WriteFile(ctx, filepath.Join(s.stored, name), strings.Repeat(read, 4000))
			},
			func() error {
				return (&workloadRun{Pair: s.Pair}).capture(ctx, pcap, func() error {
					return s.mounted(ctx, v, rig.RDMA, f, func(_ *rig.Mount, dir string) error {
						return s.as(ctx, alice.ID, `cd $1; sed s/read/written/g $2 >$2.new`, dir, name)()
					})
				})
			},
			func() error {
				return expectFile(ctx, s.ServerNode, filepath.Join(s.stored, name+".new"), strings.Repeat(written, 4000))
			},
		)
		wire, readErr := os.ReadFile(pcap)
		if err := trace.Join(err, readErr, expect(len(wire) > 4000*len(written+read), "the capture has only %d bytes", len(wire))); err != nil {
			return err
		}
		for _, text := range []string{written, read, name} {
			if seen := bytes.Contains(wire, []byte(text)); seen != (f == krb5i) {
				return fmt.Errorf("%q is on the wire: %v", text, seen)
			}
		}
	}
	return nil
}

// changedByte writes through a relay that changes the data. That krb5 stores the change proves the relay.
func (s *realmStep) changedByte(ctx context.Context, v rig.Version) error {
	e := s.Server.Export().By(v)
	r, err := startRelay(netip.AddrPortFrom(e.Addr, rig.TCPPort), s.Host.Addr)
	if err != nil {
		return err
	}
	defer r.close()
	var options []string
	if v == rig.V3 {
		options = []string{"mounthost=" + e.Addr.String()}
	}
	e.Addr, e.TCPPort = s.Host.Addr, r.port()

	hosts, err := s.Client.ReadFile(ctx, "/etc/hosts")
	if err != nil {
		return err
	}

	data := strings.Repeat("a", 100)
	var changes atomic.Int32 // that are still to be made
	change := func(b []byte) {
		if at := bytes.Index(b, []byte(data[:50])); at >= 0 && changes.Add(-1) >= 0 {
			b[at] = 'b'
		}
	}
	r.alter.Store(&change)
	const write = `printf $2 | dd of=$1 conv=fsync status=none`
	stores := func(name, want string) func() error {
		return trace.Step(func() error { return expectFile(ctx, s.ServerNode, filepath.Join(s.stored, name), want) })
	}
	times := func(n int32) func() error { return func() error { changes.Store(n); return nil } }
	return trace.InTurn(
		// rpc.gssd asks for a ticket by the name of the mounted address.
		func() error { return s.Client.AppendFile(ctx, "/etc/hosts", fmt.Sprintln(e.Addr, rig.ServerName)) },
		func() error {
			return s.mountedFrom(ctx, e, rig.TCP, krb5, func(_ *rig.Mount, dir string) error {
				return trace.InTurn(times(1), s.as(ctx, alice.ID, write, dir+"/unsigned", data), stores("unsigned", "b"+data[1:]))
			}, options...)
		},
		func() error {
			return s.mountedFrom(ctx, e, rig.TCP, krb5i, func(_ *rig.Mount, dir string) error {
				return trace.InTurn(
					times(1000), s.refused(ctx, alice.ID, "Input/output error", write, dir+"/always", data), stores("always", ""),
					times(0), s.as(ctx, alice.ID, write, dir+"/never", data), stores("never", data),
				)
			}, options...)
		},
		func() error { return s.Client.WriteFile(ctx, "/etc/hosts", hosts) },
	)
}

// bothCopy has alice and then bob write a file and read it from the server.
func (s *realmStep) bothCopy(ctx context.Context, dir string, between func() error) error {
	const script = `head -c 70001 /dev/urandom | tee /tmp/$2 >$1/$2; dd if=$1/$2 iflag=direct bs=1M status=none | cmp - /tmp/$2`
	name := s.name + "-" + filepath.Base(filepath.Dir(dir))
	return trace.InTurn(s.as(ctx, alice.ID, script, dir, name+"-alice"), between, s.as(ctx, bob.ID, script, dir, name+"-bob"))
}

func (s *realmStep) expectContexts(enctype string) error {
	got := s.contexts()
	return expect(len(got) >= 3 && !slices.ContainsFunc(got, func(e string) bool { return e != enctype }),
		"the contexts have the types %v; want those of the machine and of two users, all %s", got, enctype)
}

// mixedEnctypes mounts with a ticket whose session key is of a type with SHA-1, and then uses one
// with SHA-2. Linux reads no checksum that is longer than the mount's first, so the server must
// choose one type for both.
func (s *realmStep) mixedEnctypes(ctx context.Context, v rig.Version) error {
	sessionKey := func(a rig.Account, enctype string) func() error {
		return s.as(ctx, a.ID, `klist -e | grep -A1 nfs/ | grep "tkt): $1,"`, enctype)
	}
	issue := func(enctype string) func() error {
		return func() error { return s.realm.Admin("setstr", rig.ServerPrincipal, "session_enctypes", enctype) }
	}
	return trace.InTurn(
		issue("aes256-sha1"),
		func() error { return s.forgetTickets(ctx) },
		func() error {
			return s.mounted(ctx, v, rig.RDMA, krb5p, func(_ *rig.Mount, dir string) error {
				return s.bothCopy(ctx, dir, issue("aes256-sha2"))
			})
		},
		sessionKey(alice, "aes256-cts-hmac-sha1-96"),
		sessionKey(bob, "aes256-cts-hmac-sha384-192"),
		func() error { return s.expectContexts(aes256SHA2) },
		func() error { return s.realm.Admin("delstr", rig.ServerPrincipal, "session_enctypes") },
	)
}

// sha1 is a realm that has not moved to SHA-2. The server gets its new keys while it runs.
func (s *realmStep) sha1(ctx context.Context, v rig.Version) error {
	rekey := func(permitted string, options ...string) func() error {
		return trace.Step(func() error {
			return trace.Join(s.newServerKeys(options...), s.ServerNode.Upload(ctx, s.realm.Keytab(rig.ServerPrincipal), rig.Keytab),
				s.realm.Configure(ctx, s.ServerNode, "permitted_enctypes = "+permitted), s.forgetTickets(ctx))
		})
	}
	copies := func(f flavor) func() error {
		return func() error {
			return s.mounted(ctx, v, rig.RDMA, f, func(_ *rig.Mount, dir string) error {
				return s.bothCopy(ctx, dir, func() error { return nil })
			})
		}
	}
	return trace.InTurn(
		rekey("aes256-sha1 aes128-sha1", "-e", "aes256-sha1:normal"),
		copies(krb5i), copies(krb5p),
		func() error { return s.expectContexts(aes256SHA1) },
		rekey("DEFAULT"),
	)
}

// newServerKeys replaces the server's keys in the KDC and in the host's copy of its keytab.
func (k *realmRig) newServerKeys(options ...string) error {
	keytab := k.realm.Keytab(rig.ServerPrincipal)
	return trace.Join(os.Remove(keytab), k.realm.Admin(slices.Concat([]string{"ktadd", "-k", keytab}, options, []string{rig.ServerPrincipal})...))
}

// restart kills the server during a copy, and so ends every context.
func (s *realmStep) restart(ctx context.Context, v rig.Version) error {
	if err := work(ctx, s.ServerNode, "copy-source", s.stored); err != nil {
		return err
	}
	f := map[rig.Version]flavor{rig.V3: krb5, rig.V42: krb5i}[v]
	return s.mounted(ctx, v, rig.RDMA, f, func(_ *rig.Mount, dir string) error {
		var before int
		err := s.copying(ctx, dir, func() error {
			before = len(s.contexts())
			return trace.Join(s.Server.Kill(ctx), s.Server.Start(ctx))
		})
		return trace.Join(err, expect(!ours() || len(s.contexts()) > before, "the client has made no new context"))
	})
}

// expiry lets two tickets run out. Alice has a new one by then, so her copy goes on. Bob is shut
// out until he has one too.
func (s *realmStep) expiry(ctx context.Context, v rig.Version) error {
	const life = "20s"
	if err := work(ctx, s.ServerNode, "copy-source", s.stored); err != nil {
		return err
	}
	return s.mounted(ctx, v, rig.RDMA, krb5p, func(_ *rig.Mount, dir string) error {
		var before int
		return trace.InTurn(
			func() error { return s.logIn(ctx, bob, "-l", life) },
			s.as(ctx, bob.ID, `: >$1/in-time`, dir),
			func() error { return s.logIn(ctx, alice, "-l", life) },
			s.as(ctx, alice.ID, `: >$1/copy`, dir),
			func() error { return s.logIn(ctx, alice) },
			func() error {
				before = len(s.contexts())
				return s.copying(ctx, dir, func() error {
					return s.gssd.Until(ctx, func() bool { return len(s.contexts()) > before })
				})
			},
			s.refused(ctx, bob.ID, denied+"|Key has expired|Stale file handle", `: >$1/too-late`, dir),
			func() error { return s.logIn(ctx, bob) },
			// The client remembers a failure for some seconds.
			s.as(ctx, bob.ID, `until touch $1/again; do sleep 0.5; done; [ ! -e $1/too-late ]`, dir),
		)
	})
}
