package exports

import (
	"context"
	"fmt"
)

// CheckNames looks up every host and netgroup, and warns of those that admit
// nobody. The answers stay cached, so that the first clients need not wait. It
// says nothing of look-ups that are still running when ctx ends.
func (t *Table) CheckNames(ctx context.Context) []Diagnostic {
	for _, e := range t.exports { // all look-ups start before the first is waited for
		for _, c := range e.Clients {
			switch rule := c.rule.(type) {
			case *hostRule:
				rule.addrs.get()
			case *netgroupRule:
				rule.members.get()
			}
		}
	}
	var r report
	for _, e := range t.exports {
		for _, c := range e.Clients {
			var failure error
			switch rule := c.rule.(type) {
			case *hostRule:
				a := rule.addrs.wait(ctx)
				if failure = a.failure(); a.succeeded() && len(a.value) == 0 {
					r.warnOfMissingHost(c)
				}
			case *netgroupRule:
				a := rule.members.wait(ctx)
				if failure = a.failure(); a.succeeded() && len(a.value.names)+len(a.value.addrs) == 0 {
					r.warnOf(c.Position, c.Name[1:], fmt.Sprintf(`try "getent netgroup %s", and see the netgroup line of /etc/nsswitch.conf`, c.Name[1:]),
						"netgroup %s is unknown or lists no host")
				}
			}
			if failure != nil {
				r.warnOf(c.Position, c.Name, "repair the name service or remove the entry, since clients that it may mean wait or have fewer rights",
					"%s cannot be looked up (%s)", failure.Error())
			}
		}
	}
	return r.sorted()
}

func (r *report) warnOfMissingHost(c *Client) {
	if _, isOption := keywords[c.Name]; isOption {
		r.add(c.Position, Warning, "there is no host named "+c.Name, fmt.Sprintf("an option goes in parentheses, as in CLIENT(%s)", c.Name))
		return
	}
	r.warnOf(c.Position, c.Name, "correct the name, or write the address; if it is part of the path, put the path in double quotes", "there is no host named %s")
}

func (a *answer[T]) failure() error {
	if a == nil {
		return nil
	}
	return a.err
}
