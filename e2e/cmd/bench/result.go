package main

import "math"

// A side is one of the two servers.
type side int

const (
	ours side = iota
	peer
)

// order returns who has each turn: A B B A A B and so on, so that a steady
// drift in the machine's speed favours neither.
func order(rounds int) []side {
	turns := make([]side, 2*rounds)
	for i := range turns {
		turns[i] = side((i + 1) / 2 % 2)
	}
	return turns
}

// A result is one job's rates, by side and round. Higher is better.
type result struct {
	job, unit string
	rates     [2][]float64
}

// resultByTurn sorts out the rates of the turns of order.
func resultByTurn(job, unit string, rates []float64) result {
	res := result{job: job, unit: unit}
	for turn, side := range order(len(rates) / 2) {
		res.rates[side] = append(res.rates[side], rates[turn])
	}
	return res
}

// A ratio is the geometric mean of the rounds' ratios, with its 95% interval,
// and each side's mean rate.
type ratio struct {
	Middle figure `json:"middle"`
	Low    figure `json:"low"`
	High   figure `json:"high"`
	Ours   figure `json:"ours,omitempty"`
	Peer   figure `json:"peer,omitempty"`
	Unit   string `json:"unit,omitempty"`
	// Generator is the load generator's CPU time in our turns, as a percentage of one core.
	Generator figure `json:"generator,omitempty"`
}

func (r result) finding() finding {
	logs := make([]float64, len(r.rates[ours]))
	for i := range logs {
		logs[i] = math.Log(r.rates[ours][i] / r.rates[peer][i])
	}
	n, m, squares := float64(len(logs)), mean(logs), 0.0
	for _, x := range logs {
		squares += (x - m) * (x - m)
	}
	reach := student95(len(logs)-1) * math.Sqrt(squares/(n-1)/n)
	return finding{Job: r.job, Rounds: len(logs), Ratio: &ratio{
		Middle: figure(math.Exp(m)), Low: figure(math.Exp(m - reach)), High: figure(math.Exp(m + reach)),
		Ours: figure(mean(r.rates[ours])), Peer: figure(mean(r.rates[peer])), Unit: r.unit,
	}}
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

// student95 is the two-sided 95% quantile of Student's t. From four degrees of
// freedom on, its expansion about the normal quantile is within 0.3%.
func student95(freedom int) float64 {
	if freedom < 4 {
		return []float64{12.706, 4.303, 3.182}[freedom-1]
	}
	x := 1 / float64(freedom)
	return 1.95996 + x*(2.37227+x*(2.8225+x*2.55585))
}
