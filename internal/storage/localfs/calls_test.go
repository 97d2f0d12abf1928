package localfs

// The methods here make one call each, by handle, where [FS.Go] would have it run.

func (s *site) call(c *Call, h *Handle, use Use, op func(*Call, File) error) error {
	own, done := *c, make(chan error, 1)
	run := func() {
		f, err := s.OpenOnce(&own, h)
		if err == nil {
			err = op(&own, f)
			f.Close()
		}
		done <- err
	}
	if !s.Go(&own, h, use, run) {
		run()
	}
	return <-done
}

func call1[A any](s *site, c *Call, h *Handle, use Use, op func(*Call, File) (A, error)) (a A, _ error) {
	err := s.call(c, h, use, func(c *Call, f File) (err error) {
		a, err = op(c, f)
		return err
	})
	return a, err
}

func call2[A, B any](s *site, c *Call, h *Handle, use Use, op func(*Call, File) (A, B, error)) (a A, b B, _ error) {
	err := s.call(c, h, use, func(c *Call, f File) (err error) {
		a, b, err = op(c, f)
		return err
	})
	return a, b, err
}

func (s *site) GetAttr(c *Call, h *Handle) (Attr, error) {
	return call1(s, c, h, Inspecting, func(c *Call, f File) (Attr, error) { return f.AttrFor(c) })
}

func (s *site) StatFS(c *Call, h *Handle) (Usage, Attr, error) {
	return call2(s, c, h, Inspecting, func(_ *Call, f File) (Usage, Attr, error) { return f.StatFS() })
}

func (s *site) GetACL(c *Call, h *Handle) (ACLs, Attr, error) {
	return call2(s, c, h, Inspecting, func(_ *Call, f File) (ACLs, Attr, error) { return f.GetACL() })
}

func (s *site) Readlink(c *Call, h *Handle, buf []byte) (int, Attr, error) {
	return call2(s, c, h, Inspecting, func(_ *Call, f File) (int, Attr, error) { return f.Readlink(buf) })
}

func (s *site) Commit(c *Call, h *Handle) (Verifier, Attr, error) {
	return call2(s, c, h, Flushing, func(c *Call, f File) (Verifier, Attr, error) { return f.Commit(c) })
}

func (s *site) SetACL(c *Call, h *Handle, acls ACLs) (Attr, error) {
	return call1(s, c, h, Changing, func(c *Call, f File) (Attr, error) { return f.SetACL(c, acls) })
}

func (s *site) SetAttr(c *Call, h *Handle, ch *Change, guard *Time) (WCC, error) {
	return call1(s, c, h, Setting, func(c *Call, f File) (WCC, error) { return f.SetAttr(c, ch, guard) })
}

func (s *site) Access(c *Call, h *Handle, want Rights) (Rights, Attr, error) {
	return call2(s, c, h, Asking, func(c *Call, f File) (Rights, Attr, error) { return f.Access(c, want) })
}

func (s *site) Lookup(c *Call, h *Handle, name []byte) (Object, Attr, error) {
	return call2(s, c, h, Searching, func(c *Call, f File) (Object, Attr, error) { return f.Lookup(c, name) })
}

func (s *site) ReadDir(c *Call, h *Handle, cookie uint64, size int, plus bool, emit func(*Entry) bool) (bool, Attr, error) {
	return call2(s, c, h, Searching, func(c *Call, f File) (bool, Attr, error) { return f.ReadDir(c, cookie, size, plus, emit) })
}

func (s *site) Read(c *Call, h *Handle, off uint64, buf []byte) (n int, eof bool, attr Attr, _ error) {
	err := s.call(c, h, Reading, func(c *Call, f File) (err error) {
		n, eof, attr, err = f.Read(c, off, buf)
		return err
	})
	return n, eof, attr, err
}

func (s *site) Write(c *Call, h *Handle, off uint64, data []byte, how Stability) (Written, error) {
	use := Writing
	if how == Unstable {
		use = UnstableWrite(off, len(data))
	}
	return call1(s, c, h, use, func(c *Call, f File) (Written, error) { return f.Write(c, off, data, how) })
}

func (s *site) Create(c *Call, h *Handle, name []byte, how *CreateHow) (Object, WCC, error) {
	use := Naming
	if how.Mode == Exclusive {
		use = Changing
	}
	return call2(s, c, h, use, func(c *Call, f File) (Object, WCC, error) { return f.Create(c, name, how) })
}

func (s *site) Mkdir(c *Call, h *Handle, name []byte, attr *Change) (Object, WCC, error) {
	return call2(s, c, h, Naming, func(c *Call, f File) (Object, WCC, error) { return f.Mkdir(c, name, attr) })
}

func (s *site) Symlink(c *Call, h *Handle, name, target []byte, attr *Change) (Object, WCC, error) {
	return call2(s, c, h, Changing, func(c *Call, f File) (Object, WCC, error) { return f.Symlink(c, name, target, attr) })
}

func (s *site) Mknod(c *Call, h *Handle, name []byte, t Type, dev Device, attr *Change) (Object, WCC, error) {
	return call2(s, c, h, Changing, func(c *Call, f File) (Object, WCC, error) { return f.Mknod(c, name, t, dev, attr) })
}

func (s *site) Remove(c *Call, h *Handle, name []byte) (WCC, error) {
	return call1(s, c, h, Naming, func(c *Call, f File) (WCC, error) { return f.Remove(c, name) })
}

func (s *site) Rmdir(c *Call, h *Handle, name []byte) (WCC, error) {
	return call1(s, c, h, Naming, func(c *Call, f File) (WCC, error) { return f.Rmdir(c, name) })
}

func (s *site) Rename(c *Call, from *Handle, fromName []byte, to *Handle, toName []byte) (WCC, WCC, error) {
	return call2(s, c, from, Naming, func(c *Call, f File) (WCC, WCC, error) {
		toDir, err := s.Open(c, to)
		if err != nil {
			return WCC{}, WCC{}, err
		}
		defer toDir.Close()
		return f.Rename(c, fromName, toDir, toName)
	})
}

func (s *site) Link(c *Call, h, dir *Handle, name []byte) (Attr, WCC, error) {
	return call2(s, c, dir, Changing, func(c *Call, f File) (Attr, WCC, error) {
		file, err := s.Open(c, h)
		if err != nil {
			return Attr{}, WCC{}, err
		}
		defer file.Close()
		return f.Link(c, file, name)
	})
}

// OpenPrivate runs on no thread of its own, as the lock manager's calls do not.
func (s *site) OpenPrivate(c *Call, h *Handle, write bool) (*Private, error) {
	f, err := s.Open(c, h)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.OpenPrivate(c, write)
}

func (s *site) open(h *Handle) File {
	s.t.Helper()
	f, err := s.Open(s.c, h)
	must(s.t, err)
	return f
}

func (s *site) MayLock(c *Call, h *Handle, write bool) error {
	return s.call(c, h, Changing, func(c *Call, f File) error { return f.MayLock(c, write) })
}
