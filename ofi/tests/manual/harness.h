/* Checks the provider against libfabric's manual pages. Each case runs in a process of its own. */
#pragma once
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <unistd.h>

#include "../check.h"

#define API FI_VERSION(1, 17)
#define ANY FI_ADDR_UNSPEC
#define CX(number) ((void *)(uintptr_t)(number))
#define LARGE (3u << 20 | 5)
#define EVERYTHING (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE)

void enroll(const char *name, void (*body)(void));
#define TEST(name)                                                                            \
    static void name(void);                                                                   \
    __attribute__((constructor)) static void enroll_##name(void) { enroll(#name, name); }     \
    static void name(void)

/* Zeros mean: every capability, a thread-safe domain, tagged entries and a table. */
struct options {
    uint64_t caps, cq_flags;
    enum fi_threading threading;
    enum fi_cq_format format;
    enum fi_av_type av_type;
    int mr_mode;
    int counters, disabled;
};

/* An endpoint with a fabric, a domain and queues of its own. */
struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *tx, *rx;
    struct fid_cntr *sends, *receives, *reads, *writes;
    struct fid_ep *ep;
    char name[FI_NAME_MAX];
};

struct fi_info *hints_for(uint64_t caps);
struct node *open_node(struct options options);
void close_node(struct node *node);
fi_addr_t insert(struct node *node, const void *name);

/* Opens `a` and `b`, each of which knows the other as address 0. */
extern struct node *a, *b;
void open_pair(struct options options);
#define PAIR(...) open_pair((struct options){__VA_ARGS__})
#define NODE(...) open_node((struct options){__VA_ARGS__})

/* Wait for the next entry, which must be a success, or a failure with `code`, of `context`. */
struct fi_cq_tagged_entry success(struct fid_cq *cq, void *context);
struct fi_cq_err_entry failure(struct fid_cq *cq, void *context, int code);
void nothing(struct fid_cq *cq);
