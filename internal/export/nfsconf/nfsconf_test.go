package nfsconf

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestRead(t *testing.T) {
	const clean = "# ports\n[nfsd]\nport=1\n\n[mountd]\n# port=0\nport=20048\n"
	t.Setenv("NFSCONF_TEST_PORT", "20048")
	for name, tc := range map[string]struct{ text, want, problem string }{
		"clean":              {clean, "20048", ""},
		"CRLF":               {strings.ReplaceAll(clean, "\n", "\r\n"), "20048", ""},
		"CR":                 {strings.ReplaceAll(clean, "\n", "\r"), "20048", ""},
		"byte-order mark":    {"\uFEFF[mountd]\nport=20048\n", "20048", ""},
		"no last newline":    {strings.TrimSpace(clean), "20048", ""},
		"capitals":           {strings.ToUpper(clean), "20048", ""},
		"blanks":             {" [ mountd ] # note\n\tport\u00a0= 20048 \n", "20048", ""},
		"comments":           {"; note\n[mountd]\nport=20048 ; why # not", "20048", ""},
		"quotes":             {"[mountd]\nport='1'\nport=\"20048\" # note", "20048", ""},
		"joined lines":       {"[mountd]\nport=\\\r\n  20048", "20048", ""},
		"emptied":            {clean + "port=", "", ""},
		"a subsection":       {"[mountd \"other\"]\nport=20048", "", ""},
		"include":            {"[mountd]\nport=1\ninclude=more\ninclude=-gone", "20048", ""},
		"after an include":   {"[mountd]\ninclude=more\nport=2", "2", ""},
		"a variable":         {"[mountd]\nport=$A\n[environment]\nA=$B\nB=20048", "20048", ""},
		"the environment":    {"[mountd]\nport=$NFSCONF_TEST_PORT\n[environment]\nNFSCONF_TEST_PORT=1", "20048", ""},
		"an unset variable":  {"[mountd]\nport=$A", "", ""},
		"a loop of them":     {"[mountd]\nport=$A\n[environment]\nA=$A", "$A", ""},
		"a missing include":  {clean + "include=gone", "20048", "nfs.conf:8: open "},
		"a loop of includes": {clean + "include=nfs.conf", "20048", "includes itself"},
		"no equals sign":     {clean + "port 1", "20048", `nfs.conf:8: "port 1" is not a setting`},
		"an open section":    {clean + "[statd\n", "20048", "nfs.conf:8: \"[statd\" opens no section"},
		"no section":         {"port=1", "", "nfs.conf:1: port is in no section"},
		"an open quote":      {clean + "port=\"1", "20048", "nfs.conf:8: a quotation mark"},
		"UTF-16":             {"\xff\xfe[\x00", "", "UTF-16"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for file, text := range map[string]string{"nfs.conf": tc.text, "more": "port=20048\n[statd]\nport=3\n"} {
				if err := os.WriteFile(filepath.Join(dir, file), []byte(text), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			c := Read(filepath.Join(dir, "absent"), filepath.Join(dir, "nfs.conf"))
			if s, ok := c.Get(Key{"mountd", "port"}); s.Value != tc.want || ok != (tc.want != "") {
				t.Errorf("the port is %q, want %q", s.Value, tc.want)
			}
			if got := strings.Join(c.Problems, "\n"); (got == "") != (tc.problem == "") || !strings.Contains(got, tc.problem) {
				t.Errorf("the problems are %q, want %q", got, tc.problem)
			}
		})
	}
}
