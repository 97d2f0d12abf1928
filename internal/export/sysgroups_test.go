package export

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func FuzzGetent(f *testing.F) {
	f.Add("ada:x:7:70::/home/ada:/bin/sh\n", "ada    8 9\n")
	f.Add("a 1:x:7:70\n", "a 1 8\n")
	f.Add("ada:x", "bob 1")
	f.Fuzz(func(t *testing.T, entry, line string) {
		groups, err := groupsByGetent(t.Context(), "7", func(_ context.Context, database, _ string) (string, error) {
			return map[string]string{"passwd": entry, "initgroups": line}[database], nil
		})
		if err != nil {
			return
		}
		fields := strings.Split(entry, ":")
		printed := fields[0] + " " + strings.Join(groups[1:], " ")
		again, err := groupsByGetent(t.Context(), "7", func(_ context.Context, database, _ string) (string, error) {
			return map[string]string{"passwd": entry, "initgroups": printed}[database], nil
		})
		if err != nil || groups[0] != fields[3] || !slices.Equal(groups, again) || !strings.HasPrefix(line, fields[0]) {
			t.Errorf("got %q, and then %q, %v", groups, again, err)
		}
	})
}

func TestSystemGroupsAsksGetent(t *testing.T) {
	bin := t.TempDir()
	script := `#!/bin/sh
case "$2 $3" in
"passwd 7") echo 'ann lee:x:7:70::/:/bin/sh' ;;
"initgroups ann lee") echo 'ann lee      71 72' ;;
"passwd 8") exit 2 ;;
*) exit 9 ;;
esac
`
	if err := os.WriteFile(filepath.Join(bin, "getent"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", bin)
	if got, err := SystemGroups(t.Context(), 7); err != nil || !slices.Equal(got, []oncrpc.GID{70, 71, 72}) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := SystemGroups(t.Context(), 8); !errors.Is(err, exports.ErrNoSuchName) {
		t.Errorf("an unknown user gives %v", err)
	}
	if _, err := SystemGroups(t.Context(), 9); err == nil || errors.Is(err, exports.ErrNoSuchName) {
		t.Errorf("a failure gives %v", err)
	}
}

func TestSystemGroupsOfThisHost(t *testing.T) {
	for i, path := range []string{os.Getenv("PATH"), t.TempDir()} {
		t.Run(strconv.Itoa(i), func(t *testing.T) {
			t.Setenv("PATH", path)
			if got, err := SystemGroups(t.Context(), 0); err != nil || !slices.Contains(got, 0) {
				t.Errorf("root is in %v, %v", got, err)
			}
			if _, err := SystemGroups(t.Context(), 1987654321); !errors.Is(err, exports.ErrNoSuchName) {
				t.Errorf("an unknown user gives %v", err)
			}
		})
	}
}
