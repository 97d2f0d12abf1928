package locks

import (
	"slices"
	"sort"
)

type span struct {
	Range
	mode Mode
}

// spans are one owner's locks on one file. They are in order and do not overlap,
// and those that touch differ in mode.
type spans []span

// around returns the bounds of the spans that overlap r.
func (s spans) around(r Range) (from, to int) {
	from = sort.Search(len(s), func(i int) bool { return s[i].Last >= r.First })
	to = sort.Search(len(s), func(i int) bool { return s[i].First > r.Last })
	return from, to
}

// conflict returns the first span that keeps another owner from having want.
func (s spans) conflict(want span) (span, bool) {
	from, to := s.around(want.Range)
	for _, held := range s[from:to] {
		if want.mode == Exclusive || held.mode == Exclusive {
			return held, true
		}
	}
	return span{}, false
}

// covers reports whether all of want is held, in its mode.
func (s spans) covers(want span) bool {
	from, to := s.around(want.Range)
	return from < to && s[from].mode == want.mode && s[from].First <= want.First && want.Last <= s[from].Last
}

// within returns the state of every byte of r, the unlocked ones too.
func (s spans) within(r Range) []span {
	var parts []span
	from, to := s.around(r)
	for _, held := range s[from:to] {
		if held.First > r.First {
			parts = append(parts, span{Range{r.First, held.First - 1}, unlocked})
		}
		parts = append(parts, span{Range{max(held.First, r.First), min(held.Last, r.Last)}, held.mode})
		if held.Last >= r.Last {
			return parts
		}
		r.First = held.Last + 1
	}
	return append(parts, span{r, unlocked})
}

// An edit replaces the spans between two bounds.
type edit struct {
	from, to int
	with     [3]span
	n        int
}

func (e *edit) growth() int { return e.n - (e.to - e.from) }

func (e *edit) add(next span) {
	switch {
	case next.mode == unlocked:
	case e.n > 0 && e.with[e.n-1].mode == next.mode && e.with[e.n-1].Last == next.First-1:
		e.with[e.n-1].Last = next.Last
	default:
		e.with[e.n] = next
		e.n++
	}
}

// plan works out how to give a range a mode, splitting and merging as POSIX does.
func (s spans) plan(want span) (e edit) {
	// One byte more on each side takes in the neighbours that may merge.
	e.from, e.to = s.around(Range{want.First - 1, min(want.Last, MaxOffset-1) + 1})
	if e.from < e.to && s[e.from].First < want.First {
		e.add(span{Range{s[e.from].First, want.First - 1}, s[e.from].mode})
	}
	e.add(want)
	if e.from < e.to && s[e.to-1].Last > want.Last {
		e.add(span{Range{want.Last + 1, s[e.to-1].Last}, s[e.to-1].mode})
	}
	return e
}

func (s spans) apply(e *edit) spans { return slices.Replace(s, e.from, e.to, e.with[:e.n]...) }
