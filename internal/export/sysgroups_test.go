package export

import (
	"context"
	"slices"
	"strings"
	"testing"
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
