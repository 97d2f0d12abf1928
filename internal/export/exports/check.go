package exports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// CheckNames looks up every host and netgroup, and warns of those that admit
// nobody. The answers stay cached, so that the first clients need not wait. It
// says nothing of look-ups that are still running when ctx ends.
func (t *Table) CheckNames(ctx context.Context) []Diagnostic {
	var named []*Client
	for _, e := range t.exports {
		for _, c := range e.Clients {
			if c.lookup != nil {
				c.lookup.prefetch() // so that the waits overlap
				named = append(named, c)
			}
		}
	}
	var r report
	for _, c := range named {
		_, isOption := keywords[c.Name]
		switch err := c.lookup.check(ctx); {
		case err == nil:
		case !errors.Is(err, ErrNoSuchName):
			r.warnOf(c.Position, c.Name, "repair the name service or remove the entry, since clients that it may mean wait or have fewer rights",
				"%s cannot be looked up (%s)", err.Error())
		case c.kind == kindNetgroup:
			r.warnOf(c.Position, c.Name[1:], fmt.Sprintf(`try "getent netgroup %s", and see the netgroup line of /etc/nsswitch.conf`, c.Name[1:]),
				"netgroup %s is unknown or lists no host")
		case isOption:
			r.add(c.Position, Warning, "there is no host named "+c.Name, fmt.Sprintf("an option goes in parentheses, as in CLIENT(%s)", c.Name))
		default:
			r.warnOf(c.Position, c.Name, "correct the name, or write the address; if it is part of the path, put the path in double quotes", "there is no host named %s")
		}
	}
	return r.sorted()
}

// A nameLookup is the look-up of a host or a netgroup that an entry names.
type nameLookup interface {
	prefetch()
	// check returns ErrNoSuchName, or why the name service has never answered.
	check(context.Context) error
}

func (c *cachedLookup[T]) prefetch() { c.get() }

func (c *cachedLookup[T]) check(ctx context.Context) error {
	if a := c.wait(ctx); a != nil && !a.found {
		return cmp.Or(a.err, ErrNoSuchName)
	}
	return nil
}
