package portmap

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// FuzzReplies has a port mapper give the same results to every question.
func FuzzReplies(f *testing.F) {
	const maxResults = 4096
	var answer atomic.Pointer[[]byte]
	procedures := make([]oncrpc.Procedure, procDump+1)
	for i := range procedures {
		procedures[i] = oncrpc.Procedure{Name: "ANY", MaxResults: maxResults, Handler: oncrpc.HandlerFunc(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
			reply.Results = xdr.AppendFixed(reply.Results, *answer.Load())
			return nil
		})}
	}
	server := oncrpc.NewServer(oncrpc.NewMux(
		oncrpc.Program{Name: "two", Number: program, Version: version2, Procedures: procedures},
		oncrpc.Program{Name: "three", Number: program, Version: version3, Procedures: procedures},
	), oncrpc.ServerConfig{})
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		f.Fatal(err)
	}
	go func() { _ = server.Serve(l) }() // Shutdown waits for it
	f.Cleanup(func() { _ = server.Shutdown(context.Background()) })
	conn, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		f.Fatal(err)
	}
	c := newClient(conn)
	f.Cleanup(func() { c.Close() })

	f.Add(xdr.AppendUint32(nil, uint32(2049)))
	f.Add(xdr.AppendUint32(nil, uint32(1<<16)))
	f.Add(xdr.AppendOpaque(nil, []byte("192.0.2.1.8.1")))
	f.Add(xdr.AppendBool(xdr.Append(xdr.AppendBool(nil, true), &binding{key{nfs, 3, tcp4}, "0.0.0.0.8.1", "root"}), false))
	f.Fuzz(func(t *testing.T, data []byte) {
		results := data[:min(len(data), maxResults)&^3]
		answer.Store(&results)
		d := xdr.NewDecoder(results)
		first := d.Uint32()
		if port, err := c.getPort(t.Context(), mapping{}); (err == nil) != (d.Err() == nil && first < 1<<16) || err == nil && uint32(port) != first {
			t.Errorf("GETPORT gave %d, %v", port, err)
		}
		if err := c.change(t.Context(), procSet, binding{}); (err == nil) != (first == 1) {
			t.Errorf("SET gave %v", err)
		}
		if port, err := c.getAddress(t.Context(), key{}); port != 0 && (err != nil || int(first) > len(results)-xdr.Unit) {
			t.Errorf("GETADDR gave %d, %v", port, err)
		}
		const leastEntry = 6 * xdr.Unit
		if all, err := c.dump(t.Context()); err == nil && (len(all) > 0 != (first == 1) || len(all)*leastEntry >= len(results)) {
			t.Errorf("DUMP gave %v", all)
		}
	})
}
