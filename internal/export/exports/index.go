package exports

import (
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// shortList is how many entries are tested faster than they are looked up.
const shortList = 4

// An index tells which entries of a list need not be tested, because their rules would
// say no. It admits nobody: only a rule does. Entries are known by their positions.
type index struct {
	entries []*Client
	// always are those that no key describes, such as patterns and netgroups.
	always []int

	byNetwork          map[netip.Prefix][]int
	lengths4, lengths6 []int // of the keys of byNetwork

	names  *names
	byHost map[string][]int
	hosts  []int
	survey atomic.Pointer[survey]
}

func newIndex(entries []*Client, n *names) *index {
	x := &index{entries: entries, names: n}
	if len(entries) > shortList {
		x.byNetwork, x.byHost = make(map[netip.Prefix][]int), make(map[string][]int)
	}
	for i, c := range entries {
		switch {
		case len(entries) <= shortList, c.host == "" && !c.bounds.IsValid():
			x.always = append(x.always, i)
		case c.host != "":
			x.byHost[c.host], x.hosts = append(x.byHost[c.host], i), append(x.hosts, i)
		default:
			x.byNetwork[c.bounds] = append(x.byNetwork[c.bounds], i)
			if lengths := x.lengths(c.bounds.Addr()); !slices.Contains(*lengths, c.bounds.Bits()) {
				*lengths = append(*lengths, c.bounds.Bits())
			}
		}
	}
	return x
}

func (x *index) lengths(family netip.Addr) *[]int {
	if family.Is4() {
		return &x.lengths4
	}
	return &x.lengths6
}

// A selection has every entry whose rule may say anything but no to an address.
type selection struct {
	keyed, always []int // each in order
	// unsettled are the host names that may lack an answer. Those that have been
	// seen with the address are in keyed too.
	unsettled []cohort
}

// A cohort is some entries, in order, that give the same rights.
type cohort struct {
	rights    *Options // nil for those that are left out
	positions []int
}

// selectFor takes an address that is unmapped, and room for the result.
func (x *index) selectFor(addr netip.Addr, room []int) selection {
	if len(x.always) == len(x.entries) {
		return selection{always: x.always}
	}
	var unsettled []cohort
	if len(x.hosts) > 0 {
		// In this order, a name that is answered meanwhile is in one of the two.
		unsettled = x.unsettled()
		for _, h := range x.names.book.at(addr.WithZone("")) {
			room = append(room, x.byHost[h.name]...)
		}
	}
	for _, bits := range *x.lengths(addr) {
		network, _ := addr.Prefix(bits) // the length is one of its family
		room = append(room, x.byNetwork[network]...)
	}
	slices.Sort(room)
	return selection{room, x.always, unsettled}
}

// next takes the first of keyed and always, or returns -1.
func (s *selection) next() int {
	i := -1
	switch {
	case len(s.keyed) > 0 && (len(s.always) == 0 || s.keyed[0] < s.always[0]):
		i = s.keyed[0]
		s.keyed = s.keyed[1:]
	case len(s.always) > 0:
		i = s.always[0]
		s.always = s.always[1:]
	}
	return i
}

// surveyStep is the least time between two surveys, unless there is a reload. It must
// be far below every lifetime of a name.
const surveyStep = 100 * time.Millisecond

// A survey says that until some time, all host names but some have an answer in force.
type survey struct {
	until     time.Time
	epoch     uint32
	unsettled []cohort
}

func (x *index) unsettled() []cohort {
	s, epoch := x.survey.Load(), x.names.hosts.service.epoch.Load()
	if s == nil || s.epoch != epoch || time.Until(s.until) <= 0 {
		s = x.takeSurvey(epoch)
		x.survey.Store(s)
	}
	return s.unsettled
}

// takeSurvey also starts the look-ups that fall due before the next one, as the rules
// that are not tested would have.
func (x *index) takeSurvey(epoch uint32) *survey {
	now := time.Now()
	soon := now.Add(surveyStep)
	s := &survey{until: now.Add(foundLife.refresh), epoch: epoch}
	groups := make(map[Options]int)
	var leftOut []int
	for _, i := range x.hosts {
		c := x.entries[i]
		a := c.addrs.latest.Load()
		current, due := a != nil && a.epoch == epoch, soon
		if current && soon.Sub(a.at) < a.life.refresh {
			due = a.at.Add(a.life.refresh)
		} else {
			c.addrs.start(a)
		}
		if !current || a.err != nil || soon.Sub(a.at) >= a.life.expire {
			due = soon
			if !c.served() {
				leftOut = append(leftOut, i)
			} else if g, ok := groups[c.Options]; ok {
				s.unsettled[g].positions = append(s.unsettled[g].positions, i)
			} else {
				groups[c.Options], s.unsettled = len(s.unsettled), append(s.unsettled, cohort{&c.Options, []int{i}})
			}
		}
		if due.Before(s.until) {
			s.until = due
		}
	}
	if leftOut != nil {
		s.unsettled = append(s.unsettled, cohort{positions: leftOut})
	}
	return s
}

// An addressBook finds the host names whose latest answer has an address. Reading takes no lock.
type addressBook struct {
	writing sync.Mutex
	hosts   sync.Map // netip.Addr to []*bookedHost, whose elements never change
}

type bookedHost struct {
	name  string
	addrs []netip.Addr // guarded by addressBook.writing
}

func (b *addressBook) at(addr netip.Addr) []*bookedHost {
	v, _ := b.hosts.Load(addr)
	hosts, _ := v.([]*bookedHost)
	return hosts
}

// follow has each answer of c booked before it is used. A table may use c after the
// cache has dropped it, so only the collector knows when to strike it out.
func (b *addressBook) follow(name string, c *cachedLookup[[]netip.Addr]) {
	h := &bookedHost{name: name}
	c.answered = func(addrs []netip.Addr) { b.move(h, addrs) }
	runtime.AddCleanup(c, func(h *bookedHost) { b.move(h, nil) }, h)
}

func (b *addressBook) move(h *bookedHost, addrs []netip.Addr) {
	b.writing.Lock()
	defer b.writing.Unlock()
	for _, addr := range addrs {
		if hosts := b.at(addr); !slices.Contains(hosts, h) {
			b.hosts.Store(addr, append(hosts, h))
		}
	}
	for _, addr := range h.addrs {
		if slices.Contains(addrs, addr) {
			continue
		}
		if rest := slices.DeleteFunc(slices.Clone(b.at(addr)), func(other *bookedHost) bool { return other == h }); len(rest) > 0 {
			b.hosts.Store(addr, rest)
		} else {
			b.hosts.Delete(addr)
		}
	}
	h.addrs = addrs
}
