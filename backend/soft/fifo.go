package soft

// A fifo is a queue that grows on demand, so that an idle connection stays small.
type fifo[T any] struct {
	ring       []T // its length is zero or a power of two
	head, size int
}

func (f *fifo[T]) len() int { return f.size }

// at points to the i'th oldest item, until the next push.
func (f *fifo[T]) at(i int) *T { return &f.ring[(f.head+i)&(len(f.ring)-1)] }

func (f *fifo[T]) push(v T) {
	if f.size == len(f.ring) {
		ring := make([]T, max(4, 2*f.size))
		n := copy(ring, f.ring[f.head:])
		copy(ring[n:], f.ring[:f.head])
		f.ring, f.head = ring, 0
	}
	*f.at(f.size) = v
	f.size++
}

func (f *fifo[T]) pop() T {
	v := f.ring[f.head]
	f.head = (f.head + 1) & (len(f.ring) - 1)
	f.size--
	return v
}
