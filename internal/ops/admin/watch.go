package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

// The limits of the time between two reports.
const (
	MinInterval = 100 * time.Millisecond
	MaxInterval = time.Hour
)

// watcherStall is how long a watcher may leave a report unread, before the server
// stops doing its accounting.
const watcherStall = time.Minute

// ErrWatchEnded reports that the server has stopped, or has dropped a watcher
// that did not read.
var ErrWatchEnded = errors.New("the server has stopped reporting")

// serveActivity writes a line of JSON for each interval, until the client leaves.
func (a Actions) serveActivity(w http.ResponseWriter, r *http.Request) {
	interval, err := time.ParseDuration(r.FormValue("argument"))
	if err != nil || interval < MinInterval || interval > MaxInterval {
		http.Error(w, fmt.Sprintf("the interval must be from %v to %v", MinInterval, MaxInterval), http.StatusBadRequest)
		return
	}
	watch, err := a.Watch()
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	defer watch.Close()
	gatherings := int((interval + time.Second - 1) / time.Second)
	ticker := time.NewTicker(interval / time.Duration(gatherings))
	defer ticker.Stop()
	stream := http.NewResponseController(w)
	for stream.Flush() == nil {
		for range gatherings {
			select {
			case <-r.Context().Done():
				return
			case <-ticker.C:
				watch.Gather()
			}
		}
		if stream.SetWriteDeadline(time.Now().Add(watcherStall)) != nil || json.NewEncoder(w).Encode(watch.Report()) != nil {
			return
		}
	}
}

// Watch yields a report of the server on stateDir after each interval. It ends
// with an error, unless ctx ends first.
func Watch(ctx context.Context, stateDir string, interval time.Duration) iter.Seq2[*activity.Report, error] {
	return func(yield func(*activity.Report, error) bool) {
		body, err := open(ctx, stateDir, activityRequest, interval.String())
		if err == nil {
			defer body.Close()
			for reports := json.NewDecoder(body); err == nil; {
				var r activity.Report
				if err = reports.Decode(&r); err != nil {
					err = fmt.Errorf("%w (%w)", ErrWatchEnded, err)
				} else if !yield(&r, nil) {
					return
				}
			}
		}
		if ctx.Err() == nil {
			yield(nil, err)
		}
	}
}
