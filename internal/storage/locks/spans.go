package locks

import (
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

// add appends a span, or merges it into the last.
func (s spans) add(next span) spans {
	switch n := len(s); {
	case next.mode == unlocked:
	case n > 0 && s[n-1].mode == next.mode && s[n-1].Last == next.First-1:
		s[n-1].Last = next.Last
	default:
		s = append(s, next)
	}
	return s
}

// plan works out how to give a range a mode, splitting and merging as POSIX does. It
// appends to with the spans, at most three, that replace those between the two bounds.
func (s spans) plan(want span, with spans) (from, to int, _ spans) {
	// One byte more on each side takes in the neighbours that may merge.
	from, to = s.around(Range{want.First - 1, min(want.Last, MaxOffset-1) + 1})
	if from < to && s[from].First < want.First {
		with = with.add(span{Range{s[from].First, want.First - 1}, s[from].mode})
	}
	with = with.add(want)
	if from < to && s[to-1].Last > want.Last {
		with = with.add(span{Range{want.Last + 1, s[to-1].Last}, s[to-1].mode})
	}
	return from, to, with
}
