// Preloaded, this makes every device behave as one whose driver refuses to register
// memory with relaxed ordering.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

#include <infiniband/verbs.h>

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	typeof(ibv_reg_mr_iova2) *next = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");

	if (!(access & IBV_ACCESS_RELAXED_ORDERING))
		return next(pd, addr, length, iova, access);
	if (length >= 1 << 20)
		fputs("refused relaxed ordering for a MiB or more\n", stderr);
	errno = EOPNOTSUPP;
	return NULL;
}
