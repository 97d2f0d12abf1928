package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// ends fails unless err is want, which may be nil.
func ends(what string, err, want error) error {
	if errors.Is(err, want) {
		return nil
	}
	return fmt.Errorf("%s gives %s, want %s", what, outcome(err), outcome(want))
}

func xattrName(size int) string { return fmt.Sprint("user.size", size) }

// setXattrs makes a file with an attribute of each size.
func setXattrs(path string, sizes []int) error {
	const passing = "user.passing"
	errs := []error{os.WriteFile(path, nil, 0o644)}
	for _, size := range sizes {
		name := xattrName(size)
		errs = append(errs, ends("setting "+name, unix.Setxattr(path, name, pattern(name, size), unix.XATTR_CREATE), nil))
	}
	return errors.Join(append(errs,
		ends("replacing what is missing", unix.Setxattr(path, passing, nil, unix.XATTR_REPLACE), unix.ENODATA),
		ends("setting", unix.Setxattr(path, passing, nil, 0), nil),
		ends("creating what exists", unix.Setxattr(path, passing, nil, unix.XATTR_CREATE), unix.EEXIST),
		ends("removing", unix.Removexattr(path, passing), nil),
		ends("removing again", unix.Removexattr(path, passing), unix.ENODATA),
	)...)
}

// checkXattrs reads as Python's os.getxattr does: into a small buffer, and after ERANGE into the largest.
func checkXattrs(path string, sizes []int) error {
	small, large := make([]byte, 128), make([]byte, 64<<10)
	var want []string
	for _, size := range sizes {
		name := xattrName(size)
		want = append(want, name)
		if size > len(small) {
			_, err := unix.Getxattr(path, name, small)
			if err := ends("a small buffer for "+name, err, unix.ERANGE); err != nil {
				return err
			}
		}
		n, err := unix.Getxattr(path, name, large)
		if err == nil {
			err = compare(large[:n], pattern(name, size))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	n, err := unix.Listxattr(path, large)
	if err != nil {
		return fmt.Errorf("listing: %w", err)
	}
	got := slices.DeleteFunc(strings.Split(string(large[:n]), "\x00"), func(name string) bool { return !strings.HasPrefix(name, "user.") })
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		return fmt.Errorf("the list is %q, want %q", got, want)
	}
	return nil
}

// extent is a multiple of any filesystem's block.
const extent = 256 << 10

// makeSpace makes the file "reserved", of four extents, and the file "sparse",
// which has data, a punched hole, data, and a hole that was never written.
func makeSpace(dir string, _ []int) error {
	reserved, err := os.Create(filepath.Join(dir, "reserved"))
	if err != nil {
		return err
	}
	sparse, err := os.Create(filepath.Join(dir, "sparse"))
	if err != nil {
		return err
	}
	_, err = sparse.Write(pattern("sparse", 3*extent))
	return errors.Join(err, sparse.Truncate(4*extent),
		ends("punching", unix.Fallocate(int(sparse.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, extent, extent), nil),
		ends("reserving", unix.Fallocate(int(reserved.Fd()), 0, 0, 4*extent), nil),
		sparse.Close(), reserved.Close())
}

func checkSpace(dir string, _ []int) error {
	var st unix.Stat_t
	if err := unix.Stat(filepath.Join(dir, "reserved"), &st); err != nil || st.Size != 4*extent || st.Blocks*512 < st.Size {
		return errors.Join(err, fmt.Errorf("the reserved file has %d bytes in %d blocks", st.Size, st.Blocks))
	}
	f, err := os.Open(filepath.Join(dir, "sparse"))
	if err != nil {
		return err
	}
	defer f.Close()
	var found []string
	for i := range int64(5) {
		for _, whence := range []int{unix.SEEK_DATA, unix.SEEK_HOLE} {
			if at, err := f.Seek(i*extent, whence); err != nil {
				found = append(found, outcome(err))
			} else {
				found = append(found, fmt.Sprint(float64(at)/extent))
			}
		}
	}
	if got, want := strings.Join(found, " "), "0 1 2 1 2 3 ENXIO 3 ENXIO ENXIO"; got != want {
		return fmt.Errorf("from each extent, the next data and hole are at %s; want %s", got, want)
	}
	want := append(pattern("sparse", 3*extent), make([]byte, extent)...)
	clear(want[extent : 2*extent])
	got, err := os.ReadFile(f.Name())
	return errors.Join(err, compare(got, want))
}

// createExclusive makes a file by O_EXCL, whose verifier a server keeps in the file's times at first.
func createExclusive(path string, _ []int) error {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	f, err := os.OpenFile(path, flags, 0o440)
	if err != nil {
		return err
	}
	_, err = os.OpenFile(path, flags, 0o440)
	return errors.Join(f.Close(), ends("a second create", err, unix.EEXIST), checkExclusive(path, nil))
}

func checkExclusive(path string, _ []int) error {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return err
	}
	for name, t := range map[string]unix.Timespec{"atime": st.Atim, "mtime": st.Mtim} {
		if (time.Duration(t.Nano() - st.Ctim.Nano())).Abs() > time.Minute {
			return fmt.Errorf("%s is %v, and ctime %v", name, time.Unix(t.Unix()), time.Unix(st.Ctim.Unix()))
		}
	}
	return hasMode(path, 0o440)
}

// duplicate copies a file to its name with ".copy", by FICLONE if numbers[0] is not 0,
// and otherwise by copy_file_range.
func duplicate(path string, numbers []int) error {
	from, err := os.Open(path)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.Create(path + ".copy")
	if err != nil {
		return err
	}
	if numbers[0] != 0 {
		err = unix.IoctlFileClone(int(to.Fd()), int(from.Fd()))
	} else {
		for n := 1; n > 0 && err == nil; {
			n, err = unix.CopyFileRange(int(from.Fd()), nil, int(to.Fd()), nil, 1<<30, 0)
		}
	}
	return errors.Join(err, to.Close())
}

// eachSample runs do on the numbers[0] files of a data set.
func eachSample(do func(path string, data []byte) error) func(string, []int) error {
	return func(dir string, numbers []int) error {
		names := make([]string, numbers[0])
		for i := range names {
			names[i] = fmt.Sprint("sample", i)
		}
		return inParallel(names, func(name string) error { return do(filepath.Join(dir, name), pattern(name, 100)) })
	}
}

func writeSample(path string, data []byte) error { return os.WriteFile(path, data, 0o644) }

func readSample(path string, want []byte) error {
	got, err := os.ReadFile(path)
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("%s: %w", path, compare(got, want))
	}
	return err
}

// look prints the mode and the text of the files named 0 to numbers[0]-1, or an errno.
func look(dir string, numbers []int) error {
	for i := range numbers[0] {
		path := filepath.Join(dir, fmt.Sprint(i))
		text, readErr := os.ReadFile(path)
		info, err := os.Stat(path)
		if err = errors.Join(readErr, err); err != nil {
			fmt.Println(outcome(err))
		} else {
			fmt.Printf("%o %s\n", info.Mode(), text)
		}
	}
	return nil
}
