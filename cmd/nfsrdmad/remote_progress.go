package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

const progressRefresh = 100 * time.Millisecond

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// A byteProgress shows a copy as a bar on a terminal's last line. Start comes before a
// copy's goroutines and end after them, and between the two the bar has its own lock.
type byteProgress struct {
	out io.Writer
	bar *progressbar.ProgressBar // nil while nothing is shown
}

// Start implements transfer.Progress.
func (p *byteProgress) Start(total int64) {
	if total == 0 {
		return
	}
	p.bar = progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(p.out), progressbar.OptionThrottle(progressRefresh), progressbar.OptionSetSpinnerChangeInterval(0),
		progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
		progressbar.OptionFullWidth(), progressbar.OptionSetRenderBlankState(true))
}

// Advance implements transfer.Progress.
func (p *byteProgress) Advance(n int64) {
	if p.bar != nil {
		_ = p.bar.Add64(n) // it objects to a file that has grown
	}
}

// report prints a failure above the bar.
func (p *byteProgress) report(err error) {
	erase := ""
	if p.bar != nil {
		erase = eraseLine
	}
	fmt.Fprintln(p.out, erase+"nfsrdmad:", err) // in one write, which the bar cannot split
}

// end leaves the bar as it stands, or erases that of a copy which failed.
func (p *byteProgress) end(failed bool) {
	switch {
	case p.bar == nil:
	case failed:
		fmt.Fprint(p.out, eraseLine)
	default:
		_ = p.bar.Finish() // it only draws
		fmt.Fprintln(p.out)
	}
	p.bar = nil
}

const eraseLine = "\r\x1b[K"
