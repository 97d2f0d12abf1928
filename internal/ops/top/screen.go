package top

import (
	"context"
	"sync"
	"time"

	"github.com/gdamore/tcell/v2"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// retryPause is the time between attempts to reach a server that has gone.
const retryPause = time.Second

// An update is the event that brings a report, or the end of them.
type update struct {
	tcell.EventTime
	report *activity.Report
	err    error
}

// Run shows the server on stateDir until the user quits or ctx ends. When the reports
// end, Run shows why and tries again, so it outlasts a restart of the server.
func Run(ctx context.Context, stateDir string, interval time.Duration) error {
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
	events := make(chan tcell.Event)
	feeders.Go(func() { screen.ChannelEvents(events, ctx.Done()) })
	feeders.Go(func() { follow(ctx, stateDir, interval, screen) })

	v := view{users: userNames{}, notice: "measuring..."}
	for {
		draw(screen, &v)
		if event, open := <-events; !open || !handle(screen, &v, event) {
			return nil
		}
	}
}

func follow(ctx context.Context, stateDir string, interval time.Duration, screen tcell.Screen) {
	for ctx.Err() == nil {
		for report, err := range admin.Watch(ctx, stateDir, interval) {
			_ = screen.PostEvent(&update{report: report, err: err}) // a screen that is far behind does without it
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
	case *update:
		if event.err != nil {
			v.report, v.notice = nil, "waiting: "+event.err.Error()
		} else {
			v.show(event.report)
		}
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
