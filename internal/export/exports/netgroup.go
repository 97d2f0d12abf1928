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

// netgroups finds netgroups without cgo. getent(1) asks NSS, and so reaches NIS,
// LDAP and SSSD. Where it is absent, or its C library has no netgroups, the file
// is read directly.
type netgroups struct {
	getent string // empty if there is none
	file   string
}

func systemNetgroups() netgroups {
	g := netgroups{file: "/etc/netgroup"}
	if name, err := exec.LookPath("getent"); err == nil {
		g.getent = name
	}
	return g
}

// The exit statuses of getent(1).
const (
	getentUnknownDatabase = 1
	getentNotFound        = 2
)

func (g netgroups) Netgroup(ctx context.Context, group string) ([]string, error) {
	if g.getent == "" {
		return g.fromFile(group)
	}
	cmd := exec.CommandContext(ctx, g.getent, "netgroup", group)
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		switch exit.ExitCode() {
		case getentUnknownDatabase:
			return g.fromFile(group)
		case getentNotFound:
			return nil, ErrNoSuchName
		}
	}
	if err != nil {
		return nil, fmt.Errorf("getent netgroup %s: %w", group, err)
	}
	hosts, _ := parseMembers(string(out))
	return hosts, nil
}

func (g netgroups) fromFile(group string) ([]string, error) {
	text, err := os.ReadFile(g.file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoSuchName
	}
	if err != nil {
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
