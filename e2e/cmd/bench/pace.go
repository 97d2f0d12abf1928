package main

import (
	"math"
	"time"
)

const (
	// precision is how far a ratio's interval should reach at most, as a part of the ratio.
	precision = 0.1
	// leastRounds keeps a few rounds that happen to agree from ending a job.
	leastRounds = 6
)

// A pace is how long each job of a row runs.
type pace struct {
	turn time.Duration
	// limit is the time after which a job ends even if it is not precise.
	limit time.Duration
	// rounds, if not zero, is the exact number of rounds, whatever their precision.
	rounds int
}

func (r *ratio) precise() bool { return r.High <= r.Middle*(1+precision) }

// first returns the number of rounds that a job starts with.
func (p pace) first() int {
	if p.rounds != 0 {
		return p.rounds
	}
	return leastRounds
}

// more estimates how many further rounds make all of a job's results precise, as far
// as they fit the limit. It is even, so that each side goes first equally often.
func (p pace) more(results []result, elapsed time.Duration) int {
	if p.rounds != 0 {
		return 0
	}
	done, needed := float64(len(results[0].rates[ours])), 0.0
	for _, res := range results {
		if r := res.finding().Ratio; !r.precise() {
			// An interval narrows with the square root of the rounds.
			excess := math.Log(float64(r.High/r.Middle)) / math.Log1p(precision)
			needed = max(needed, done*(excess*excess-1))
		}
	}
	affordable := done * (p.limit - elapsed).Seconds() / elapsed.Seconds()
	// The estimate from a few rounds is rough, so at most double them before the next.
	return 2 * int(max(min(math.Ceil(min(needed, done)/2), affordable/2), 0))
}

// repeat runs batches of rounds until p asks for no more. It is for jobs that are slow to start.
func (p pace) repeat(batch func(rounds int) ([]result, error)) ([]result, error) {
	began := time.Now()
	results, err := batch(p.first())
	for err == nil {
		rounds := p.more(results, time.Since(began))
		if rounds == 0 {
			break
		}
		var further []result
		further, err = batch(rounds)
		for i, res := range further {
			for side, rates := range res.rates {
				results[i].rates[side] = append(results[i].rates[side], rates...)
			}
		}
	}
	return results, err
}

// alternate gives the contenders turns until the ratio of each of the rates is precise.
func (p pace) alternate(contenders [2]contender, rates ...func(sample) float64) (samples [2][]sample, err error) {
	began := time.Now()
	for rounds := p.first(); rounds > 0; {
		for _, side := range order(rounds) {
			s, err := contenders[side].take()
			if err != nil {
				return samples, err
			}
			samples[side] = append(samples[side], s)
		}
		var results []result
		for _, rate := range rates {
			results = append(results, resultOf("", "", samples, rate))
		}
		rounds = min(p.more(results, time.Since(began)), 2)
	}
	return samples, nil
}
