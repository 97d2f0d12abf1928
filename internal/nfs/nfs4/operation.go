package nfs4

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// traits are what a COMPOUND must know of an operation before it runs it.
type traits struct {
	// sessionless says that it may come alone, without SEQUENCE.
	sessionless bool
	// changes says that it has effects, and so must not run unless its results will fit.
	changes bool
	// fromMemory says that it heeds [compound.hurried].
	fromMemory bool
	// use is what it does with its file. results is the size of its largest results,
	// without what its planner adds.
	use     localfs.Use
	results int
}

// An operation is an entry of the table.
type operation struct {
	traits
	newStep func() step
}

// A step is one operation of one COMPOUND, with its arguments. It is used again for later calls.
type step interface {
	// reset returns the arguments, zeroed.
	reset() xdr.Value
	// plan runs where the call was received, and must not block.
	plan(*compound)
	// run appends the results to [compound.out], unless it fails.
	run(*compound) error
}

// arguments is a pointer to arguments.
type arguments[A any] interface {
	*A
	xdr.Value
}

// A definition is an operation whose arguments are of type A.
type definition[A any] struct {
	operation
	planner func(*compound, *A)
	runner  func(*compound, *A) error
}

func define[A any, P arguments[A]](run func(*compound, *A) error, t traits) *operation {
	return definePlanned[A, P](run, nil, t)
}

// definePlanned is for an operation whose arguments bear on the call's memory, or on where it runs.
func definePlanned[A any, P arguments[A]](run func(*compound, *A) error, plan func(*compound, *A), t traits) *operation {
	d := &definition[A]{operation: operation{traits: t}, planner: plan, runner: run}
	d.newStep = func() step { return &stepOf[A, P]{definition: d} }
	return &d.operation
}

type stepOf[A any, P arguments[A]] struct {
	*definition[A]
	args A
}

func (s *stepOf[A, P]) reset() xdr.Value {
	s.args = *new(A)
	return P(&s.args)
}

func (s *stepOf[A, P]) plan(c *compound) {
	if s.planner != nil {
		s.planner(c, &s.args)
	}
}

func (s *stepOf[A, P]) run(c *compound) error { return s.runner(c, &s.args) }

// A stepPool keeps the steps of earlier calls, so that a call allocates none.
type stepPool [nfs4proto.OpcodeLimit][]step

func (p *stepPool) get(code nfs4proto.Opcode) step {
	spare := p[code]
	if len(spare) == 0 {
		return operations[code].newStep()
	}
	p[code] = spare[:len(spare)-1]
	return spare[len(spare)-1]
}

func (p *stepPool) put(code nfs4proto.Opcode, s step) { p[code] = append(p[code], s) }
