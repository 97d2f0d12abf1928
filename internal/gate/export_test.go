package gate

// Abandoned counts the running calls whose clients have left their connections.
func (g *Gate) Abandoned() (calls int64) {
	for _, e := range g.current.Load().byID {
		calls += e.load.abandoned.Load()
	}
	return calls
}

// ReadLinksWith replaces the way in which MNT reads symbolic links.
func (g *Gate) ReadLinksWith(read func(string) (string, error)) { g.links.read = read }
