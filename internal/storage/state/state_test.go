package state

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contents(t testing.TB, dir string) map[string]string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	files := make(map[string]string)
	for _, e := range entries {
		text, err := os.ReadFile(filepath.Join(dir, e.Name()))
		must(t, err)
		files[e.Name()] = string(text)
	}
	return files
}

func dirWith(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func keyIn(t *testing.T, dir string) [KeySize]byte {
	t.Helper()
	d, err := Open(dir)
	must(t, err)
	must(t, d.Close())
	return d.Key()
}

func fixtureKey() (key [KeySize]byte) {
	for i := range key {
		key[i] = byte(i)
	}
	return key
}

func TestFirstStartMakesAPrivateLastingKey(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a", "b")
	if key := keyIn(t, dir); key != keyIn(t, dir) || key == keyIn(t, t.TempDir()) {
		t.Error("the key changes, or is not random")
	}
	d, err := Open(dir)
	must(t, err)
	defer d.Close()
	for _, path := range d.Secrets() {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}
	if _, err := Open(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("a second server gets %v", err)
	}
}

// Servers have directories like the fixture. If the test fails, the code has to change back.
func TestFormatVersion1(t *testing.T) {
	fixture := contents(t, "testdata/v1")
	for name, files := range map[string]map[string]string{
		"whole":     fixture,
		"cut short": {keyName: fixture[keyName], formatName + ".new": "nfsrd"},
	} {
		dir := dirWith(t, files)
		if keyIn(t, dir) != fixtureKey() || !maps.Equal(contents(t, dir), fixture) {
			t.Errorf("%s: now %q", name, contents(t, dir))
		}
	}
}

func TestBadStateIsLeftAlone(t *testing.T) {
	fixture := contents(t, "testdata/v1")
	key, format := fixture[keyName], fixture[formatName]
	for name, tc := range map[string]struct {
		files map[string]string
		want  error
	}{
		"no key":           {map[string]string{formatName: format}, ErrDamaged},
		"short key":        {map[string]string{formatName: format, keyName: key[:40]}, ErrDamaged},
		"altered key":      {map[string]string{formatName: format, keyName: "f" + key[1:]}, ErrDamaged},
		"only a short key": {map[string]string{keyName: key[:40]}, ErrDamaged},
		"empty format":     {map[string]string{formatName: "", keyName: key}, ErrDamaged},
		"newer":            {map[string]string{formatName: "nfsrdmad state 2\nanything"}, ErrNewer},
	} {
		dir := dirWith(t, tc.files)
		for range 2 { // the first failure must not keep the lock
			if _, err := Open(dir); !errors.Is(err, tc.want) || !strings.Contains(err.Error(), dir) {
				t.Errorf("%s: %v", name, err)
			}
		}
		if !maps.Equal(contents(t, dir), tc.files) {
			t.Errorf("%s: the files were changed", name)
		}
	}
}

func TestLoadKey(t *testing.T) {
	text := strings.TrimSpace(contents(t, "testdata/v1")[keyName])
	dir := dirWith(t, map[string]string{"bare": text, "windows": "\ufeff" + strings.ToUpper(text) + "\r\n", "long": text + "00", "open": text})
	must(t, os.Chmod(filepath.Join(dir, "open"), 0o640))
	for name, advice := range map[string]string{"bare": "", "windows": "", "long": "openssl", "missing": "openssl", "open": "chmod 600"} {
		key, err := LoadKey(filepath.Join(dir, name))
		if advice == "" && (err != nil || key != fixtureKey()) ||
			advice != "" && (err == nil || !strings.Contains(err.Error(), advice) || strings.Contains(err.Error(), text)) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestUserDir(t *testing.T) {
	t.Setenv("HOME", "/home/ann")
	for xdg, want := range map[string]string{"/s": "/s/nfsrdmad", "relative": "/home/ann/.local/state/nfsrdmad"} {
		t.Setenv("XDG_STATE_HOME", xdg)
		if got, err := userDir(); got != want || err != nil {
			t.Errorf("%q gives %q, %v", xdg, got, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range contents(f, "testdata/v1") {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if check, err := parseFormat(text); err == nil && !bytes.Equal(formatText(check), text) ||
			err != nil && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNewer) {
			t.Errorf("as a format: %x, %v", check, err)
		}
		if key, err := parseKey(text); err == nil && !bytes.Contains(bytes.ToLower(text), bytes.TrimSpace(formatKey(key))) {
			t.Errorf("as a key: %x", key)
		}
	})
}
