package limit

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// maxCaps keeps the list of networks short, which each call is compared with.
const maxCaps = 4096

// Config is what Open needs.
type Config struct {
	Store   *state.Dir
	Limiter *caps.Limiter
	// Exported reports whether a path is that of an export.
	Exported func(path string) bool
	Logger   *slog.Logger
}

// A Table is a server's caps. It is safe for concurrent use.
type Table struct {
	cfg Config

	mu     sync.Mutex
	list   []Cap // sorted, and replaced whole
	lifted bool
}

// Open applies the caps that the state directory holds.
func Open(cfg Config) (*Table, error) {
	t := &Table{cfg: cfg}
	text, err := cfg.Store.Read(fileName)
	if err == nil {
		t.list, err = parse(text)
	}
	if errors.Is(err, state.ErrDamaged) {
		return nil, fmt.Errorf("%w; removing that file costs only the caps", err)
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, c := range t.list {
		t.log("a cap applies", c)
	}
	t.apply()
	return t, nil
}

// List returns the caps: those of users, of networks and of exports, each in order.
func (t *Table) List() []Cap {
	t.mu.Lock()
	defer t.mu.Unlock()
	return append([]Cap{}, t.list...)
}

// Set adds a cap, or changes those rates of one that c gives, and returns the result. After an error nothing has changed.
func (t *Table) Set(c Cap) (Cap, error) {
	if err := c.check(); err != nil {
		return Cap{}, err
	}
	if c.Export != "" && !t.cfg.Exported(c.Export) {
		return Cap{}, fmt.Errorf("%q is not an export; 'nfsrdmad status' lists them", c.Export)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	list := slices.Clone(t.list)
	switch i, found := t.find(c.Target); {
	case found:
		c.Rates = Rates{cmp.Or(c.Bandwidth, list[i].Bandwidth), cmp.Or(c.Calls, list[i].Calls)}
		list[i] = c
	case len(list) >= maxCaps:
		return Cap{}, fmt.Errorf("the server has %d caps already; clear one", maxCaps)
	default:
		list = slices.Insert(list, i, c)
	}
	return c, t.replace(list, "a cap is set", c)
}

// Clear removes a cap, and returns it. After an error nothing has changed.
func (t *Table) Clear(target Target) (Cap, error) {
	if err := target.check(); err != nil {
		return Cap{}, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i, found := t.find(target)
	if !found {
		return Cap{}, fmt.Errorf("%v has no cap; 'nfsrdmad limit' lists those that there are", target)
	}
	c := t.list[i]
	return c, t.replace(slices.Delete(slices.Clone(t.list), i, i+1), "a cap is cleared", c)
}

// Lift stops applying the caps, so that no call keeps a server from stopping. They stay stored.
func (t *Table) Lift() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lifted = true
	t.apply()
}

func (t *Table) find(target Target) (int, bool) {
	return slices.BinarySearchFunc(t.list, target, Cap.compare)
}

func (t *Table) replace(list []Cap, event string, c Cap) error {
	if err := t.cfg.Store.Write(fileName, format(list)); err != nil {
		return fmt.Errorf("the caps stay as they were, since they cannot be stored: %w", err)
	}
	t.list = list
	t.apply()
	t.log(event, c)
	return nil
}

func (t *Table) apply() {
	rates := map[caps.Target]caps.Rates{}
	if !t.lifted {
		for _, c := range t.list {
			rates[c.key()] = caps.Rates{Bytes: c.Bandwidth, Calls: c.Calls}
		}
	}
	t.cfg.Limiter.Set(rates)
}

func (t *Table) log(event string, c Cap) {
	t.cfg.Logger.Info(event, c.Kind(), c.Name(), "bytes_per_second", c.Bandwidth, "calls_per_second", c.Calls)
}
