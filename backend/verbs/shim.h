// The calls that Go cannot make itself, because they are macros, fill unions or
// link structures, and those that are worth doing in one crossing.
//
// A function that returns int gives a negative errno on failure.

#ifndef NFSRDMA_SHIM_H
#define NFSRDMA_SHIM_H

#include <stdbool.h>
#include <stdint.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// These mirror workq.Transfer and its constants. hardware.go checks them.
enum { SHIM_BATCH = 64 };
enum { SHIM_SEND = 1, SHIM_SEND_WITH_INV, SHIM_WRITE, SHIM_READ };
enum { SHIM_SIGNALED = 1, SHIM_FENCE = 2 };

struct shim_transfer {
	uint64_t tag, addr, remote_addr;
	uint32_t length, lkey, rkey;
	uint8_t op, flags;
};

struct shim_qp {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	uint32_t max_inline;
	bool siw;

	// Only the poller uses these.
	bool armed; // a notification was requested, and has not been read
	unsigned unacked;
};

struct shim_async_event {
	enum ibv_event_type kind;
	uintptr_t object; // the queue pair or completion queue concerned, or 0
};

int shim_create_qp(struct shim_qp *q, struct rdma_cm_id *id, struct ibv_pd *pd,
		   uint32_t sends, uint32_t recvs, int vector);
int shim_fail_qp(struct shim_qp *q);
int shim_destroy_cq(struct shim_qp *q);

int shim_post_send(struct shim_qp *q, const struct shim_transfer *t, int n);
int shim_post_recv(struct shim_qp *q, const struct shim_transfer *t, int n);
int shim_poll(struct shim_qp *q, struct ibv_wc *wc, int n);
// If this returns 0, the next completion makes the channel readable.
int shim_poll_or_arm(struct shim_qp *q, struct ibv_wc *wc, int n);

int shim_handshake(struct rdma_cm_id *id, bool accept, const void *data, uint8_t length,
		   uint8_t ord, uint8_t ird);
struct ibv_mr *shim_reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access);
struct shim_async_event shim_describe(const struct ibv_async_event *event);

#endif
