/* Prints the nanoseconds that an 8-byte message takes between two endpoints of one thread, through
 * libfabric. `examples/direct.rs` is the same loop without it. */
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <time.h>

#include "../tests/check.h"

enum { BATCH = 10000, BATCHES = 100 };

int main(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq[2];
    struct fid_ep *ep[2];
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    OK(fi_getinfo(FI_VERSION(1, 17), 0, 0, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, 0));
    OK(fi_domain(fabric, info, &domain, 0));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, 0));
    for (int i = 0; i < 2; i++) {
        char name[FI_NAME_MAX];
        OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &cq[i], 0));
        OK(fi_endpoint(domain, info, &ep[i], 0));
        OK(fi_ep_bind(ep[i], &av->fid, 0));
        OK(fi_ep_bind(ep[i], &cq[i]->fid, FI_TRANSMIT | FI_RECV));
        OK(fi_enable(ep[i]));
        OK(fi_getname(&ep[i]->fid, name, &(size_t){sizeof name}));
        EQUAL(fi_av_insert(av, name, 1, 0, 0, 0), 1);
    }
    double best = 1e9;
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (uint64_t i = 0, got; i < BATCH; i++) {
            struct fi_cq_tagged_entry entry;
            int from = i % 2, to = !from;
            OK(fi_trecv(ep[to], &got, 8, 0, from, 1, 0, &got));
            OK(fi_tinject(ep[from], &i, 8, to, 1));
            while (fi_cq_read(cq[to], &entry, 1) == -FI_EAGAIN)
                fi_cq_read(cq[from], 0, 0);
            EQUAL(got, i);
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        double each = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / BATCH;
        best = each < best ? each : best;
    }
    printf("%.1f\n", best);
}
