// Package backendtest is the contract that every [backend.Provider] passes.
//
// It checks what the doc comments of package backend promise, on connections
// from the provider to itself. It cannot see the wire or delay a peer, so a
// provider that can do either should add tests of its own.
//
//	func TestContract(t *testing.T) {
//		backendtest.Run(t, soft.New(soft.Config{}), netip.MustParseAddr("127.0.0.1"))
//	}
package backendtest

import (
	"iter"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend"
)

// testPatience bounds every wait of Run. Emulated devices on a busy machine are slow.
const testPatience = time.Minute

var cases = []struct {
	name string
	run  func(fabric)
}{
	{"Handshake", testHandshake},
	{"NoPrivateData", testNoPrivateData},
	{"LongPrivateData", testLongPrivateData},
	{"Reject", testReject},
	{"BadQueues", testBadQueues},
	{"BusyPort", testBusyPort},
	{"ListenerClose", testListenerClose},
	{"EstablishCancelled", testEstablishCancelled},
	{"SlowAccept", testSlowAccept},

	{"Memory", testMemory},
	{"SendRecv", testSendRecv},
	{"Write", testWrite},
	{"Read", testRead},
	{"ZeroLength", testZeroLength},
	{"Signalling", testSignalling},
	{"ReadSeesWrite", testReadSeesWrite},
	{"Fence", testFence},
	{"ConcurrentPosts", testConcurrentPosts},
	{"SharedDomain", testSharedDomain},

	{"Bundle", testBundle},
	{"BundleOfManyReads", testBundleOfManyReads},
	{"BundlesOverlap", testBundlesOverlap},
	{"VariantWrap", testVariantWrap},
	{"RefusedBundle", testRefusedBundle},
	{"InvalidateKey", testInvalidateKey},
	{"RegionLimits", testRegionLimits},
	{"RemoteRegions", testRemoteRegions},

	{"SendQueueFull", testSendQueueFull},
	{"RecvQueueFull", testRecvQueueFull},
	{"Malformed", testMalformed},
	{"BadLocalKey", testBadLocalKey},
	{"BadRemoteKey", testBadRemoteKey},
	{"ShortReceive", testShortReceive},
	{"Flush", testFlush},
	{"HangUp", testHangUp},
	{"CloseBusy", testCloseBusy},
}

// Run runs the contract as subtests of t. The provider must be able to listen
// on addr, a local address, and to dial it; Run picks the ports.
//
// A subtest fails if it leaves a goroutine behind, so Run must not run in
// parallel with other tests.
func Run(t *testing.T, provider backend.Provider, addr netip.Addr) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			running := goleak.IgnoreCurrent()
			t.Cleanup(func() { goleak.VerifyNone(t, running) })
			c.run(fabric{goTest{t}, provider, addr, testPatience})
		})
	}
}

// Check is [Run] for a program that is no test. It runs one case at a time, and yields
// its name and its first failure, or nil. A case fails if one wait takes longer than patience.
func Check(provider backend.Provider, addr netip.Addr, patience time.Duration) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for _, c := range cases {
			if !yield(c.name, record(func(t tester) { c.run(fabric{t, provider, addr, patience}) })) {
				return
			}
		}
	}
}
