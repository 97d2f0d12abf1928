package main

import (
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/rs/zerolog"
)

// newLogger returns a logger for the libraries, that writes to out through zerolog.
func newLogger(out io.Writer, levelName, format string) *slog.Logger {
	level, _ := zerolog.ParseLevel(levelName) // the flag has checked it
	terminal := isTerminal(out)
	if format == "text" || format == "auto" && terminal {
		out = zerolog.ConsoleWriter{Out: out, TimeFormat: time.TimeOnly, NoColor: !terminal || os.Getenv("NO_COLOR") != ""}
	}
	return slog.New(zerolog.NewSlogHandler(zerolog.New(zerolog.SyncWriter(out)).Level(level)))
}
