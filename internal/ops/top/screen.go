package top

import (
	"context"
	"iter"
	"sync"
	"time"

	"github.com/gdamore/tcell/v2"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

// retryPause is the time between attempts to reach a server that has gone.
const retryPause = time.Second

// A Source yields reports until it fails, or ctx ends.
type Source func(ctx context.Context) iter.Seq2[*activity.Report, error]

type update struct {
	report *activity.Report
	err    error
}

// Run takes over the terminal until the user quits or ctx ends. When source
// fails, Run shows why and tries again, so it outlasts a restart of the server.
func Run(ctx context.Context, source Source) error {
	screen, err := tcell.NewScreen()
	if err == nil {
		err = screen.Init()
	}
	if err != nil {
		return err
	}
	defer screen.Fini()

	var feeders sync.WaitGroup
	defer feeders.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	events, updates := make(chan tcell.Event), make(chan update)
	feeders.Go(func() { screen.ChannelEvents(events, ctx.Done()) })
	feeders.Go(func() { follow(ctx, source, updates) })

	v := view{users: userNames{}, notice: "measuring..."}
	for {
		draw(screen, &v)
		select {
		case u := <-updates:
			if u.err != nil {
				v.report, v.notice = nil, "waiting: "+u.err.Error()
			} else {
				v.show(u.report)
			}
		case event, open := <-events:
			if !open || !handle(screen, &v, event) {
				return nil
			}
		}
	}
}

func follow(ctx context.Context, source Source, updates chan<- update) {
	for ctx.Err() == nil {
		for report, err := range source(ctx) {
			select {
			case updates <- update{report, err}:
			case <-ctx.Done():
			}
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
		}
	}
}

// handle reports whether to go on.
func handle(screen tcell.Screen, v *view, event tcell.Event) bool {
	switch event := event.(type) {
	case *tcell.EventError: // the terminal has gone
		return false
	case *tcell.EventResize:
		screen.Sync()
	case *tcell.EventKey:
		switch event.Key() {
		case tcell.KeyCtrlC, tcell.KeyEscape:
			return false
		case tcell.KeyCtrlL:
			screen.Sync()
		case tcell.KeyRune:
			v.press(event.Rune())
			return event.Rune() != 'q'
		}
	}
	return true
}

func draw(screen tcell.Screen, v *view) {
	screen.Clear()
	for y, l := range v.lines(screen.Size()) {
		screen.PutStrStyled(0, y, l.text, tcell.StyleDefault.Reverse(l.heading))
	}
	screen.Show()
}
