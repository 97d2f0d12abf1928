package exports

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"
)

// Getent asks getent(1), which reaches NIS, LDAP and SSSD without cgo. It fails with
// [errors.ErrUnsupported] if the program is absent, or its C library lacks the database.
// If a key is unknown, [ErrNoSuchName] comes with what was printed for the others.
func Getent(ctx context.Context, database string, keys ...string) (string, error) {
	const unknownDatabase, unknownKey = 1, 2
	cmd := exec.CommandContext(ctx, "getent", append([]string{"--", database}, keys...)...)
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	exit, exited := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
		return string(out), nil
	case errors.Is(err, exec.ErrNotFound), exited && exit.ExitCode() == unknownDatabase:
		return "", errors.ErrUnsupported
	case exited && exit.ExitCode() == unknownKey:
		return string(out), ErrNoSuchName
	}
	return "", fmt.Errorf("getent %s %q: %w", database, strings.Join(keys, " "), err)
}

// Netgroup reads the file directly where getent is of no use.
func (r systemResolver) Netgroup(ctx context.Context, group string) ([]string, error) {
	if out, err := Getent(ctx, "netgroup", group); !errors.Is(err, errors.ErrUnsupported) {
		hosts, _ := parseMembers(out)
		return hosts, err
	}
	text, err := os.ReadFile(r.netgroupFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return expandNetgroup(string(text), group)
}

var (
	netgroupComment = regexp.MustCompile(`#.*`)
	netgroupJoin    = regexp.MustCompile(`\\\r?\n`)
	// netgroupMember matches (host,user,domain), or the name of a group.
	netgroupMember = regexp.MustCompile(`\(([^,()]*),[^()]*\)|[^\s()]+`)
)

// expandNetgroup reads the format of netgroup(5). Groups may include each other.
func expandNetgroup(text, group string) ([]string, error) {
	text = netgroupJoin.ReplaceAllString(netgroupComment.ReplaceAllString(text, ""), " ")
	definitions := make(map[string]string)
	for line := range strings.Lines(strings.TrimPrefix(text, byteOrderMark)) {
		if words := strings.Fields(line); len(words) > 0 {
			if _, seen := definitions[words[0]]; !seen {
				definitions[words[0]] = strings.Join(words[1:], " ")
			}
		}
	}
	if _, ok := definitions[group]; !ok {
		return nil, ErrNoSuchName
	}
	var all []string
	for queue := []string{group}; len(queue) > 0; queue = queue[1:] {
		hosts, nested := parseMembers(definitions[queue[0]])
		delete(definitions, queue[0])
		all, queue = append(all, hosts...), append(queue, nested...)
	}
	return all, nil
}

func parseMembers(text string) (hosts, groups []string) {
	for _, m := range netgroupMember.FindAllStringSubmatch(text, -1) {
		if strings.HasPrefix(m[0], "(") {
			hosts = append(hosts, strings.TrimSpace(m[1]))
		} else {
			groups = append(groups, m[0])
		}
	}
	return hosts, groups
}
