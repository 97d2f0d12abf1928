package doctor

// An ID names a cause. Scripts rely on these, so none is ever renamed or given
// another meaning. docs/troubleshooting.md lists them all.
type ID string

// Of RDMA on this host, as server or client.
const (
	noVerbs          ID = "no-verbs"
	noDevice         ID = "no-device"
	portDown         ID = "port-down"
	noSubnetManager  ID = "no-subnet-manager"
	portNoAddress    ID = "port-no-address"
	moduleNotLoaded  ID = "module-not-loaded"
	moduleMissing    ID = "module-missing"
	providerMissing  ID = "provider-missing"
	deviceNodeAbsent ID = "device-node-missing"
	devicePermission ID = "device-permission"
	memlockLow       ID = "memlock-low"
)

// Of this host as a server.
const (
	serverSilent     ID = "server-silent"
	serverDegraded   ID = "server-degraded"
	softBesideDevice ID = "soft-beside-device"
	limitLow         ID = "limit-low"
	kernelServer     ID = "kernel-server"
	portInUse        ID = "port-in-use"
	portmapAbsent    ID = "portmap-absent"
	portmapClash     ID = "portmap-clash"
	lockdClash       ID = "lockd-clash"
	statdClash       ID = "statd-clash"
	noLeases         ID = "no-lease-capability"
	exportsFile      ID = "exports-file"
	exportsUnapplied ID = "exports-unapplied"
	exportMissing    ID = "export-missing"
	exportUnusable   ID = "export-unusable"
	weakHandles      ID = "weak-handles"
	longHandles      ID = "long-handles"
	stateDamaged     ID = "state-damaged"
	stateNewer       ID = "state-newer"
	stateUnusable    ID = "state-unusable"
	stateVolatile    ID = "state-volatile"
)

// Of the way to a server.
const (
	rpcrdmaMissing     ID = "rpcrdma-missing"
	rpcrdmaMismatch    ID = "rpcrdma-mismatch"
	rpcrdmaBlocked     ID = "rpcrdma-blocked"
	mountHelperMissing ID = "mount-helper-missing"
	hostUnknown        ID = "host-unknown"
	hostUnreachable    ID = "host-unreachable"
	routeNoDevice      ID = "route-no-device"
	noPortmapper       ID = "no-portmapper"
	noLockManager      ID = "no-lock-manager"
	noMountService     ID = "no-mount-service"
	noExports          ID = "no-exports"
	notExported        ID = "not-exported"
	mountRefused       ID = "mount-refused"
	mountNeedsRoot     ID = "mount-needs-root"
	nfs3Fallback       ID = "nfs3-fallback"
	fabricMismatch     ID = "fabric-mismatch"
	serverNoDevice     ID = "server-no-device"
	rdmaNotListening   ID = "rdma-not-listening"
	rdmaRejected       ID = "rdma-rejected"
	rdmaSilent         ID = "rdma-silent"
	callFailed         ID = "call-failed"
	twoServers         ID = "two-servers"
	linkDead           ID = "link-dead"
	mtuFault           ID = "mtu"
	largeTransferLost  ID = "large-transfer-lost"
	filesystemSlow     ID = "filesystem-slow"
	tcpMount           ID = "tcp-mount"
)

// Of Kerberos, on a server or on the way to one.
const (
	keytabMissing     ID = "keytab-missing"
	keytabStale       ID = "keytab-stale"
	serviceName       ID = "service-name"
	clockSkew         ID = "clock-skew"
	kdcFailed         ID = "kdc-failed"
	noGSSD            ID = "no-gssd"
	contextPortClosed ID = "context-port-closed"
)
