package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAJobRunsUntilItIsPreciseOrOutOfTime(t *testing.T) {
	for name, c := range map[string]struct {
		pace
		swing       float64 // our rate is that much higher in every other turn
		least, most int
		precise     bool
	}{
		"steady":   {pace{limit: time.Hour}, 1, leastRounds, leastRounds, true},
		"noisy":    {pace{limit: time.Hour}, 1.5, 20, 26, true},
		"hopeless": {pace{limit: time.Minute}, 10, 30, 30, false},
		"fixed":    {pace{limit: time.Hour, rounds: 3}, 10, 3, 3, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			swinging := func(swing float64) contender {
				turns := 0
				return func() (sample, error) {
					turns++
					time.Sleep(time.Second)
					return sample{calls: [2]float64{1, swing}[turns%2], elapsed: time.Second}, nil
				}
			}
			contenders := [2]contender{swinging(c.swing), swinging(1)}
			samples, err := c.alternate(contenders, sample.perSecond)
			must(t, err)
			batched, err := c.repeat(func(rounds int) ([]result, error) {
				samples, err := pace{rounds: rounds}.alternate(contenders)
				return []result{resultOf("", "", samples, sample.perSecond)}, err
			})
			must(t, err)
			for _, res := range append(batched, resultOf("", "", samples, sample.perSecond)) {
				f := res.finding()
				if f.Rounds < c.least || f.Rounds > c.most || f.Ratio.precise() != c.precise {
					t.Errorf("%s: %d rounds gave %+v", name, f.Rounds, f.Ratio)
				}
				if marked := strings.Contains(f.caveat(), "rounds"); marked == c.precise {
					t.Errorf("%s: the table says %q", name, f.caveat())
				}
			}
		})
	}
}
