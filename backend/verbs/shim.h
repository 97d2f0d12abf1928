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

enum shim_call {
	SHIM_POST_SEND,
	SHIM_POST_RECV,
	SHIM_POLL,
	// If this returns 0, the next completion makes the channel readable.
	SHIM_POLL_OR_ARM,
};

struct shim_args {
	struct shim_qp *q;
	void *items; // struct shim_transfer to post, or struct ibv_wc to fill
	int n;
	enum shim_call call;
};

int shim_data_path(const struct shim_args *args);

int shim_handshake(struct rdma_cm_id *id, bool accept, const void *data, uint8_t length,
		   uint8_t ord, uint8_t ird);
struct ibv_mr *shim_reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access);
struct shim_async_event shim_describe(const struct ibv_async_event *event);

#endif
