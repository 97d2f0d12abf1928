// Preloaded, this makes every device lose the last bytes of each large RDMA Write, and
// report success.

#define _GNU_SOURCE
#include <dlfcn.h>

#include <infiniband/verbs.h>

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next)
		if (wr->opcode == IBV_WR_RDMA_WRITE && wr->num_sge && wr->sg_list->length > 1 << 16)
			wr->sg_list->length -= 16;
	return real_post_send(qp, chain, bad);
}

// ibv_post_send is inline, and calls through the context.
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	typeof(ibv_alloc_pd) *next = dlvsym(RTLD_NEXT, "ibv_alloc_pd", "IBVERBS_1.1");

	if (context->ops.post_send != post_send) {
		real_post_send = context->ops.post_send;
		context->ops.post_send = post_send;
	}
	return next(context);
}
