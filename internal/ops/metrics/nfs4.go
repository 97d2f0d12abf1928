package metrics

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

// collectOperations sends a series for each operation and transport that was used.
func collectOperations(m sink, operations []activity.Total) {
	for _, t := range operations {
		m := m.with("operation", t.Procedure).with("transport", t.Transport.String())
		m.counter("nfs4_operations_total", "Operations that ran, of which one call has several.", t.Calls)
		for status, n := range t.Errors {
			m.with("status", status).counter("nfs4_operation_errors_total", "Operations that failed, by NFS status.", n)
		}
		m.histogram("nfs4_operation_duration_seconds", "Time that operations took. Under load it is estimated from a sample.", t.Latency)
	}
}

func collectState(m sink, s nfs4state.Stats) {
	m.gauge("nfs4_clients", "NFSv4 clients that the server knows.", s.Clients)
	m.gauge("nfs4_opens", "Files that NFSv4 clients have open, once for each owner.", s.Opens)
	m.gauge("nfs4_delegations", "Delegations that clients hold.", s.Delegations)
	m.counter("nfs4_delegations_granted_total", "Delegations granted.", s.Granted)
	m.counter("nfs4_delegations_recalled_total", "Delegations that clients were asked to return.", s.Recalled)
	m.counter("nfs4_delegations_revoked_total", "Delegations taken from clients that did not return them.", s.Revoked)
	m.counter("nfs4_clients_expired_total", "Silent clients that lost their opens and locks.", s.Expired)
	m.counter("nfs4_limit_refusals_total", "Calls that met a limit on the state of one address.", s.Refused)
}
