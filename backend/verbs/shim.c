//go:build verbs && cgo

#include <errno.h>
#include <unistd.h>

#include "shim.h"

// failure turns the result of a verb into a negative errno. Most libraries
// return an errno, some its negative, and some -1 with errno set.
static int failure(int result)
{
	if (result == -1 && errno)
		return -errno;
	return result > 0 ? -result : result;
}

static int last_error(void)
{
	return errno ? -errno : -EIO;
}

// On failure the caller still calls shim_destroy_cq.
int shim_create_qp(struct shim_qp *q, struct rdma_cm_id *id, struct ibv_pd *pd,
		   uint32_t sends, uint32_t recvs, int vector)
{
	errno = 0;
	q->channel = ibv_create_comp_channel(id->verbs);
	if (!q->channel)
		return last_error();
	// A flush completes every request, signalled or not.
	q->cq = ibv_create_cq(id->verbs, sends + recvs, NULL, q->channel, vector);
	if (!q->cq)
		return last_error();

	// No query gives the limit on inline data, so ask and fall back.
	for (;;) {
		struct ibv_qp_init_attr attr = {
			.qp_type = IBV_QPT_RC,
			.send_cq = q->cq,
			.recv_cq = q->cq,
			.cap = {
				.max_send_wr = sends,
				.max_recv_wr = recvs,
				.max_send_sge = 1,
				.max_recv_sge = 1,
				.max_inline_data = q->max_inline,
			},
		};
		if (rdma_create_qp(id, pd, &attr) == 0) {
			if (attr.cap.max_inline_data < q->max_inline)
				q->max_inline = attr.cap.max_inline_data;
			q->qp = id->qp;
			return 0;
		}
		if (q->max_inline == 0)
			return last_error();
		q->max_inline = 0;
	}
}

int shim_fail_qp(struct shim_qp *q)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	return failure(ibv_modify_qp(q->qp, &attr, IBV_QP_STATE));
}

int shim_destroy_cq(struct shim_qp *q)
{
	int err = 0;

	if (q->cq) {
		ibv_ack_cq_events(q->cq, q->unacked);
		err = failure(ibv_destroy_cq(q->cq));
	}
	if (q->channel && !err)
		err = failure(ibv_destroy_comp_channel(q->channel));
	else if (q->channel && err == -EIO)
		close(q->channel->fd); // the device is gone, and the library frees nothing
	return err;
}

// An empty transfer has no element, since to some cards length 0 means 2 GiB.
// siw's library refuses a receive without one, and its driver reads the first
// element of a Read whether it is there or not.
static int elements(const struct shim_qp *q, const struct shim_transfer *t)
{
	return t->length > 0 || q->siw;
}

int shim_post_send(struct shim_qp *q, const struct shim_transfer *t, int n)
{
	struct ibv_send_wr wrs[SHIM_BATCH], *bad;
	struct ibv_sge sges[SHIM_BATCH];

	for (int i = 0; i < n; i++, t++) {
		struct ibv_send_wr *wr = &wrs[i];

		sges[i] = (struct ibv_sge){ .addr = t->addr, .length = t->length, .lkey = t->lkey };
		*wr = (struct ibv_send_wr){
			.wr_id = t->tag,
			.next = i + 1 < n ? wr + 1 : NULL,
			.sg_list = &sges[i],
			.num_sge = elements(q, t),
			// siw's library takes the key to invalidate from here too.
			.wr.rdma = { .remote_addr = t->remote_addr, .rkey = t->rkey },
		};
		switch (t->op) {
		case SHIM_SEND:
			wr->opcode = IBV_WR_SEND;
			break;
		case SHIM_SEND_WITH_INV:
			wr->opcode = IBV_WR_SEND_WITH_INV;
			wr->invalidate_rkey = t->rkey;
			break;
		case SHIM_WRITE:
			wr->opcode = IBV_WR_RDMA_WRITE;
			break;
		case SHIM_READ:
			wr->opcode = IBV_WR_RDMA_READ;
			break;
		default:
			return -EINVAL;
		}
		if (t->flags & SHIM_SIGNALED)
			wr->send_flags |= IBV_SEND_SIGNALED;
		// Inline data is copied now, before the Reads that a fence waits for.
		if (t->flags & SHIM_FENCE)
			wr->send_flags |= IBV_SEND_FENCE;
		else if (t->op != SHIM_READ && t->length > 0 && t->length <= q->max_inline)
			wr->send_flags |= IBV_SEND_INLINE;
	}
	return failure(ibv_post_send(q->qp, wrs, &bad));
}

int shim_post_recv(struct shim_qp *q, const struct shim_transfer *t, int n)
{
	struct ibv_recv_wr wrs[SHIM_BATCH], *bad;
	struct ibv_sge sges[SHIM_BATCH];

	for (int i = 0; i < n; i++, t++) {
		sges[i] = (struct ibv_sge){ .addr = t->addr, .length = t->length, .lkey = t->lkey };
		wrs[i] = (struct ibv_recv_wr){
			.wr_id = t->tag,
			.next = i + 1 < n ? &wrs[i + 1] : NULL,
			.sg_list = &sges[i],
			.num_sge = elements(q, t),
		};
	}
	return failure(ibv_post_recv(q->qp, wrs, &bad));
}

int shim_poll(struct shim_qp *q, struct ibv_wc *wc, int n)
{
	int got = ibv_poll_cq(q->cq, n, wc);

	return got < 0 ? -EIO : got;
}

// The event that ended a sleep is read only when the queue is empty again. So
// no system call stands between waking up and the work, and a busy queue makes
// none at all.
int shim_poll_or_arm(struct shim_qp *q, struct ibv_wc *wc, int n)
{
	int got = shim_poll(q, wc, n);

	if (got != 0)
		return got;
	if (q->armed) {
		struct ibv_cq *cq;
		void *context;

		errno = 0;
		if (ibv_get_cq_event(q->channel, &cq, &context) != 0)
			return errno == EAGAIN ? 0 : last_error();
		if (++q->unacked == 1 << 16) {
			ibv_ack_cq_events(q->cq, q->unacked);
			q->unacked = 0;
		}
	}
	got = failure(ibv_req_notify_cq(q->cq, 0));
	if (got != 0)
		return got;
	q->armed = true;
	// A notification ignores completions that were there before it was asked for.
	return shim_poll(q, wc, n);
}

int shim_handshake(struct rdma_cm_id *id, bool accept, const void *data, uint8_t length,
		   uint8_t ord, uint8_t ird)
{
	struct rdma_conn_param param = {
		.private_data = data,
		.private_data_len = length,
		.initiator_depth = ord,
		.responder_resources = ird,
		.retry_count = 7, // for both ends, and ignored when accepting
		.rnr_retry_count = 6, // for the peer's Sends; 7 would mean for ever
	};

	errno = 0;
	if (accept ? rdma_accept(id, &param) : rdma_connect(id, &param))
		return last_error();
	return 0;
}

// Relaxed ordering lets a card's accesses to the memory pass one another on PCIe.
// A completion still means that all its data is in place, and nothing here looks
// sooner. The flag came with rdma-core 28, which drops it for a kernel that is too
// old. A driver may still refuse it, so any failure gets a second try without.
struct ibv_mr *shim_reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access)
{
#ifdef IBV_ACCESS_OPTIONAL_RANGE
	struct ibv_mr *mr = ibv_reg_mr(pd, (void *)addr, length, access | IBV_ACCESS_RELAXED_ORDERING);

	if (mr)
		return mr;
#endif
	return ibv_reg_mr(pd, (void *)addr, length, access);
}

struct shim_async_event shim_describe(const struct ibv_async_event *event)
{
	struct shim_async_event e = { .kind = event->event_type };

	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		e.object = (uintptr_t)event->element.cq;
		break;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		e.object = (uintptr_t)event->element.qp;
		break;
	default:
		break;
	}
	return e;
}
